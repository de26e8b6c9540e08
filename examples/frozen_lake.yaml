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

train:
  horizon: 80

evaluate:
  trials: 2048
