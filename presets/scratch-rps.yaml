# A model built from scratch learns to adapt in rock-paper-scissors. Its vocabulary comes from the game's own text, so
# env.name may be any game that lists its actions. It needs no download.
model:
  name: scratch
  layers: 2
  width: 64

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
  learning_rate: 0.001
  entropy: 0.1
  pull: 0.05
