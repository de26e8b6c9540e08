# A model from scratch learns to read its opponent in the prisoner's dilemma, and to note what it saw in three words. It
# trains against generated machines, and is judged on the Axelrod library, which needs `make install-axelrod`.
model:
  name: scratch

env:
  name: prisoners_dilemma

trial:
  episodes: 6
  memory: reflection

train:
  horizon: 100

evaluate:
  trials: 16
  episodes: 10              # More than it trains on.
