# Run it with `dvc --cd experiments repro`. It is a DVC project of its own, since stages that have never run
# would make the main one's `dvc pull` fail.
vars:
  - matrix.yaml

stages:
  resolve:
    cmd: cd .. && python -m experiments.cells
    always_changed: true
    outs:
      - outputs/resolved

  doors: &study
    matrix:
      study: [doors]
      variant: ${doors.variants}
      seed: ${seeds}
    cmd: >-
      cd .. && exec python -m experiments.run --out experiments/outputs/latest
      --params experiments/outputs/resolved/${item.study}-${item.variant}-${item.seed}/train.yaml
    deps:
      - outputs/resolved/${item.study}-${item.variant}-${item.seed}
    outs:
      - outputs/runs/${item.study}-${item.variant}-${item.seed}

  kuhn_poker:
    <<: *study
    matrix:
      study: [kuhn_poker]
      variant: ${kuhn_poker.variants}
      seed: ${seeds}

  dilemma:
    <<: *study
    matrix:
      study: [dilemma]
      variant: ${dilemma.variants}
      seed: ${seeds}

  report:
    cmd: cd .. && python -m experiments.report
    deps:
      - matrix.yaml
      - report.py
      - outputs/runs
    outs:
      - outputs/report
