# A model from scratch learns to read its opponent in the prisoner's dilemma. It trains against generated machines, and
# is judged on the Axelrod library, which needs `make install-axelrod`.
model:
  name: scratch

env:
  name: prisoners_dilemma

trial:
  episodes: 6

train:
  horizon: 100

evaluate:
  trials: 16
