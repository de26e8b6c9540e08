# A two-layer model with random weights learns to adapt in rock-paper-scissors. It needs no download.
model:
  name: tiny-llama

env:
  name: rps

train:
  horizon: 24
