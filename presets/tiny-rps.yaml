# A two-layer model with random weights learns to adapt in rock-paper-scissors. It needs no download.
model:
  name: tiny-llama

env:
  name: rps

trial:
  episodes: 3
  memory: history

rollout:
  groups: 24
  group_size: 8

credit:
  baseline: matched

train:
  iterations: 40
  learning_rate: 0.003
  entropy: 0.1
  pull: 0.05
