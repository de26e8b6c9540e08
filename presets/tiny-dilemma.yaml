# A model from scratch learns to read its opponent in the prisoner's dilemma. It trains against generated machines, and
# is judged on the Axelrod library, which needs `make install-games`.
model:
  name: scratch

env:
  name: prisoners_dilemma

trial:
  episodes: 3
  memory: history

warmup:
  teacher: best_response
  played_by: student        # The teacher never probes, so its own games would not show what a probe reveals.
  steps: 40
  trials: 256
  minibatches: 8
  replays: 3
  learning_rate: 0.005
  decay: true

rollout:
  groups: 64
  group_size: 4

credit:
  reward: cumulative
  baseline: matched
  gamma_step: 0.9
  gamma_episode: 0.9

train:
  iterations: 100
  learning_rate: 0.001
  entropy: 0.03
  checkpoint_every: 20
  publish: best

validation:
  every: 20
  trials: 800

evaluate:
  trials: 16
