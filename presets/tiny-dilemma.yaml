# A model from scratch learns to read its opponent in the prisoner's dilemma. It trains against generated machines, and
# is judged on the Axelrod library, which needs `make install-axelrod`.
model:
  name: scratch

env:
  name: prisoners_dilemma

trial:
  episodes: 3
  memory: history

rollout:
  groups: 64
  group_size: 4

credit:
  reward: cumulative
  baseline: matched
  gamma_step: 1             # A probe in the first episode is paid for in the last.
  gamma_episode: 1
  step_weight: 10           # A round pays a tenth of the episode's reward.

train:
  iterations: 195
  learning_rate: 0.001
  entropy: 0.18
  epochs: 2
  minibatch_steps: 1920     # A quarter of an iteration.
  checkpoint_every: 15
  publish: best

validation:
  every: 15
  trials: 1000

evaluate:
  trials: 16
