# docker build --target cpu --tag mage-pipeline .     or     --target cuda, and `docker run --gpus all --shm-size 16g`
FROM python:3.11.14-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 \
    DO_NOT_TRACK=1 DVC_NO_ANALYTICS=1 HF_HUB_DISABLE_TELEMETRY=1 MLFLOW_DISABLE_TELEMETRY=true \
    PREFECT_SERVER_ANALYTICS_ENABLED=false PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false
RUN apt-get update \
    && apt-get install --yes --no-install-recommends 'git=1:2.39.*' \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 mage \
    && install --directory --owner mage /app /app/outputs /app/league /data /home/mage/.cache
WORKDIR /app
CMD ["dvc", "repro"]

# PyPI's torch brings CUDA 13, so the host needs only a driver, of version 580 or newer.
# vLLM compiles kernels as it starts.
FROM base AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends 'g++=4:12.2.*' \
    && rm -rf /var/lib/apt/lists/*
COPY requirements-gpu.txt .
RUN pip install --requirement requirements-gpu.txt
COPY --chown=mage . .
RUN pip install --no-deps --editable .
USER 1000
RUN git init --quiet

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY requirements.txt .
RUN pip install --no-deps --index-url "$TORCH_INDEX" "$(grep '^torch==' requirements.txt)" \
    && pip install --requirement requirements.txt
COPY --chown=mage . .
RUN pip install --no-deps --editable .
USER 1000
RUN git init --quiet
