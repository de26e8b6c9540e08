# A model from scratch learns to avoid the holes that it has fallen into. Put frozen_lake.py beside this file.
model:
  name: scratch

env:
  name: gymnasium:FrozenLake-v1
  options:
    arguments: {is_slippery: false, max_episode_steps: 8}
    draw: frozen_lake.py:draw
    text: frozen_lake.py:place
    actions: [left, down, right, up]

trial:
  episodes: 3
  memory: history

rollout:
  groups: 64
  group_size: 4

credit:
  reward: cumulative
  baseline: matched

train:
  iterations: 80
  learning_rate: 0.002
  entropy: 0.02

evaluate:
  trials: 2048
