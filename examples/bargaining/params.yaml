# A model from scratch bargains with generated sellers, and is judged against NegMAS's negotiators.
model:
  name: scratch

env:
  name: negotiators.py:WithNegmas

trial:
  episodes: 4

evaluate:
  trials: 128
