# Tic-tac-toe by the paper's protocol and against its opponents, for a model from scratch. Tree search is its teacher.
model:
  name: scratch

env:
  name: tic_tac_toe

trial:
  episodes: 3
  redeal: false
  stop_on_success: true

warmup:
  teacher: mcts_100
  played_by: student        # Only its own failures give it second attempts to learn from.
  steps: 60

train:
  horizon: 60

evaluate:
  trials: 512
