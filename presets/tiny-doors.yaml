# A model from scratch learns to give up its first episode, and ask. It needs no download.
model:
  name: scratch

env:
  name: doors

trial:
  episodes: 2

train:
  horizon: 60

evaluate:
  trials: 1024
