# Prefect on port 4200, MLflow on 5000, and a worker. They share the host's network, and listen on its loopback only.
x-service: &service
  build: {context: ., target: "${MAGE_TARGET:-cpu}"}
  network_mode: host
  init: true
  restart: unless-stopped

services:
  prefect:
    <<: *service
    command: prefect server start --host 127.0.0.1 --port 4200
    environment:
      PREFECT_HOME: /data
    volumes: ["prefect:/data"]
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health').raise_for_status()"]
      interval: 5s
      start_period: 2m

  mlflow:
    <<: *service
    command: >-
      mlflow server --host 127.0.0.1 --port 5000 --workers 1
      --backend-store-uri sqlite:////data/mlflow.db --artifacts-destination /data/artifacts
    environment:
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"  # Eight processes that tracking does not need.
    volumes: ["mlflow:/data"]
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:5000/health').raise_for_status()"]
      interval: 5s
      start_period: 2m

  worker:
    <<: *service
    command: mage-pipeline serve --api http://127.0.0.1:4200/api
    environment:
      PREFECT_API_URL: http://127.0.0.1:4200/api
      MLFLOW_TRACKING_URI: http://127.0.0.1:5000
    volumes:
      - outputs:/app/outputs
      - league:/app/league
      - models:/home/mage/.cache
      - ./params.yaml:/app/params.yaml:ro
    shm_size: 16gb  # For vLLM's workers, NCCL and Ray. It is a limit, and only what is used takes memory.
    # With MAGE_TARGET=cuda, add:  gpus: all
    depends_on:
      prefect: {condition: service_healthy}
      mlflow: {condition: service_healthy}

volumes:
  prefect:
  mlflow:
  outputs:
  league:
  models:
