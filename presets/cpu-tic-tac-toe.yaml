# Tic-tac-toe by the paper's protocol and against its opponents, for a model from scratch. Tree search is its teacher.
model:
  name: scratch

env:
  name: tic_tac_toe

trial:
  episodes: 3
  redeal: false
  stop_on_success: true
  memory: history

warmup:
  teacher: mcts_100
  played_by: student        # Only its own failures give it second attempts to learn from.
  steps: 60
  trials: 64
  minibatches: 4
  replays: 3
  learning_rate: 0.003
  decay: true

rollout:
  groups: 32
  group_size: 8

credit:
  baseline: matched

train:
  iterations: 120
  learning_rate: 0.0005
  entropy: 0.1

evaluate:
  trials: 512
