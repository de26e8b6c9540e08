# Kuhn poker with fresh cards in every episode, where only a model of the opponent can beat the best fixed policy.
model:
  name: tiny-llama

env:
  name: kuhn_poker
  reward_scale: 1

trial:
  episodes: 3
  redeal: true
  memory: history

rollout:
  groups: 128
  group_size: 4

credit:
  baseline: matched

train:
  iterations: 200
  learning_rate: 0.002
  entropy: 0.05
  pull: 0.02

evaluate:
  trials: 4096
