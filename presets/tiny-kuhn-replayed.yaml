# Kuhn poker with the same cards in every episode of a trial.
model:
  name: scratch

env:
  name: kuhn_poker

trial:
  redeal: false

evaluate:
  trials: 768
