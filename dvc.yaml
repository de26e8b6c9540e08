# `resolve` freezes each stage's share of params.yaml, with the digests of its code, prompts and plug-ins.
# The other stages depend on those files alone, so each one reruns only when its own inputs change.
# It always runs, since DVC cannot know which files and libraries the params name.
# Folders of results `persist`, since DVC would otherwise empty them first, with any file of the user's in them.
# `exec` makes a flow DVC's own child, which lets it notice when DVC is killed.
stages:
  resolve:
    cmd: python -m mage_pipeline.stages resolve
    always_changed: true
    params:
      - params.yaml:
    outs:
      - outputs/resolved/pin
      - outputs/resolved/train
      - outputs/resolved/evaluate
      - outputs/resolved/report

  pin:
    cmd: python -m mage_pipeline.stages pin
    deps:
      - outputs/resolved/pin
    outs:
      - outputs/prepared/model.json

  prepare:
    cmd: python -m mage_pipeline.stages prepare
    deps:
      - outputs/resolved/evaluate
    outs:
      - outputs/prepared/trials
      - outputs/prepared/data

  train:
    cmd: exec python -m flows.train --params outputs/resolved/train/params.yaml --out outputs --staged
    deps:
      - outputs/resolved/train
      - outputs/prepared/model.json
      - outputs/prepared/data
    outs:
      - outputs/train/checkpoint: &kept {persist: true}
      - outputs/train/start: *kept
      - outputs/train/unpublished: *kept
      - outputs/train/rollouts: *kept
      - outputs/train/params.yaml
      - outputs/train/run.json
      - outputs/train/curve.json
    metrics:
      - outputs/train/metrics.json

  evaluate:
    cmd: exec python -m flows.evaluate --params outputs/resolved/evaluate/params.yaml --out outputs --staged
    deps:
      - outputs/resolved/evaluate
      - outputs/prepared/trials
      - outputs/train/checkpoint
      - outputs/train/start
      - outputs/train/run.json
    outs:
      - outputs/evaluation/summary.json
      - outputs/evaluation/controls.json
      - outputs/evaluation/bounds.json
      - outputs/evaluation/params.yaml
      - outputs/evaluation/results.parquet
      - outputs/evaluation/trials: *kept
      - outputs/evaluation/run.json
      - outputs/evaluation/curve.json
    metrics:
      - outputs/evaluation/metrics.json

  report:
    cmd: python -m mage_pipeline.stages report
    deps:
      - outputs/resolved/report
      - outputs/train/rollouts
      - outputs/train/params.yaml
      - outputs/evaluation/summary.json
      - outputs/evaluation/controls.json
      - outputs/evaluation/bounds.json
      - outputs/evaluation/params.yaml
      - outputs/evaluation/trials
    outs:
      - outputs/report: *kept

plots:
  - outputs/train/curve.json:
      title: Reward during training
      x: iteration
      y: [first_episode, last_episode]
      y_label: reward
  - outputs/evaluation/curve.json:
      title: Reward within a trial, against the training opponents
      x: episode
      y: [train_base, train_trained]
      y_label: reward
  - outputs/report/reward.png
