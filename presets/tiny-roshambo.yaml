model:
  name: scratch
env:
  name: roshambo
  options: {training_throws: 192}
trial:
  episodes: 1
  memory: none
warmup:
  teacher: best_response
  played_by: student
  steps: 35
  trials: 96
  minibatches: 8
  replays: 5
  learning_rate: 0.005
  decay: true
train:
  iterations: 0
validation:
  trials: 160
evaluate:
  temperature: 0.3
  top_p: 1
