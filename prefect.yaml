# `mage-pipeline serve` registers these. They write to a folder of their own, apart from DVC's outputs.
name: mage-pipeline

build:
  - mage_pipeline.tasks.serving.describe_project:
      id: project
      params: params.yaml

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ project.folder }}"

deployments:
  - name: train
    entrypoint: flows/train.py:train
    parameters: {out: outputs/deployed}
    work_pool: {name: mage}

  - name: evaluate
    entrypoint: flows/evaluate.py:evaluate
    parameters: {out: outputs/deployed}
    work_pool: {name: mage}

  - name: league
    entrypoint: flows/league.py:league
    parameters: {out: outputs/deployed}
    work_pool: {name: mage}
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
    schedules:
      - slug: nightly
        cron: "{{ project.cron }}"
        timezone: "{{ project.timezone }}"
