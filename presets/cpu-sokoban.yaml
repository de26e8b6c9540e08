# Sokoban by the paper's protocol, for a model from scratch. Its rooms are easier than the paper's, with one box and a
# short solution, and a solver is its teacher.
model:
  name: scratch

env:
  name: sokoban
  options: {shortest: 3, longest: 6, view: places}
  max_turns: 6

trial:
  episodes: 3
  stop_on_success: true

population:
  train: [{name: one_box}]
  heldout: []
  guests: [{name: slow_solver, kind: solver, options: {moves: 1}}]

warmup:
  teacher: slow_solver
  played_by: student        # Only its own failures give it second attempts to learn from.
  steps: 80

train:
  horizon: 80

evaluate:
  trials: 4096
