# Kuhn poker with fresh cards in every episode, where only a model of the opponent can beat the best fixed policy.
model:
  name: scratch

env:
  name: kuhn_poker

train:
  horizon: 300

evaluate:
  trials: 4096
