# A model from scratch learns to read its opponent within one long match of rock-paper-scissors. It trains against
# generated opponents and its earlier selves, and is judged on the 43 bots of the RoShamBo competitions.
model:
  name: scratch

env:
  name: roshambo
  options: {training_throws: 192}

population:
  train:
    - {name: habits, weight: 8}
    - {name: predictors, weight: 8}
    - {name: ensembles, weight: 4}
    - {name: random}
    - {name: randbot, weight: 0}      # Those above can play as these four bots, which are therefore not held out.
    - {name: rockbot, weight: 0}      # The benchmark needs them, and a weight of 0 has them evaluated.
    - {name: rotatebot, weight: 0}
    - {name: copybot, weight: 0}

trial:
  episodes: 1
  memory: none

warmup:
  teacher: best_response
  played_by: student        # Opponents that model the agent must see its own throws.
  steps: 200
  trials: 96
  minibatches: 8
  replays: 5
  learning_rate: 0.005
  decay: true

rollout:
  groups: 32
  group_size: 2

snapshots:
  every: 5
  keep: 2
  share: 0.15

credit:
  reward: cumulative
  baseline: matched
  divide_by_std: false
  gamma_step: 0.3           # A throw's result says most about that throw.
  step_weight: 192          # A throw pays 1/192 of the episode's reward.

train:
  horizon: 0
  minibatches: 1
  entropy_target: null
  iterations: 20
  learning_rate: 0.0005
  entropy: 0.05
  publish: best

validation:
  every: 10
  trials: 160

evaluate:
  trials: 8
  temperature: 0.5
  top_p: 1
