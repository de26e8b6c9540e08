# A model from scratch learns to read its opponent within one long match of rock-paper-scissors. It trains against
# generated opponents, and is judged on the 43 bots of the RoShamBo competitions.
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
  steps: 130

rollout:
  groups: 16                # A trial has 192 steps, where most games have a few.

credit:
  gamma_step: 0.3           # A throw's result says most about that throw.

train:
  horizon: 60

evaluate:
  trials: 8
  temperature: 0.5
  top_p: 1
