# Apart from the project's own pipeline: run it with `dvc repro experiments/dvc.yaml`.
vars:
  - matrix.yaml

stages:
  resolve:
    wdir: ..
    cmd: python -m experiments.cells
    always_changed: true
    outs:
      - outputs/experiments/resolved

  doors: &study
    matrix:
      study: [doors]
      variant: ${doors.variants}
      seed: ${seeds}
    wdir: ..
    cmd: >-
      exec python -m experiments.run --out outputs/experiments/latest
      --params outputs/experiments/resolved/${item.study}-${item.variant}-${item.seed}/train.yaml
    deps:
      - outputs/experiments/resolved/${item.study}-${item.variant}-${item.seed}
    outs:
      - outputs/experiments/runs/${item.study}-${item.variant}-${item.seed}

  rps:
    <<: *study
    matrix:
      study: [rps]
      variant: ${rps.variants}
      seed: ${seeds}

  kuhn_poker:
    <<: *study
    matrix:
      study: [kuhn_poker]
      variant: ${kuhn_poker.variants}
      seed: ${seeds}

  report:
    wdir: ..
    cmd: python -m experiments.report
    deps:
      - experiments/matrix.yaml
      - experiments/report.py
      - outputs/experiments/runs
    outs:
      - outputs/experiments/report
