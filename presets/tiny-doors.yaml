# A two-layer model with random weights learns to give up its first episode, and ask. It needs no download.
model:
  name: tiny-llama

env:
  name: doors

trial:
  episodes: 2
  memory: history

rollout:
  groups: 24
  group_size: 8

train:
  iterations: 100
  learning_rate: 0.003
  entropy: 0.02
  pull: 0.02

evaluate:
  trials: 1024
