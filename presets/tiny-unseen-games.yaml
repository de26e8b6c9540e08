# A model from scratch learns to learn matrix games. It trains on generated ones alone, and is judged on five classics.
# It is told neither the payoffs nor its opponent. It needs no download.
model:
  name: scratch
  layers: 4

games:
  generated: {name: matrix_game}
  stag_hunt: {name: matrix_game, options: {payoffs: stag_hunt}, heldout: true}
  chicken: {name: matrix_game, options: {payoffs: chicken}, heldout: true}
  battle_of_the_sexes: {name: matrix_game, options: {payoffs: battle_of_the_sexes}, heldout: true}
  matching_pennies: {name: matrix_game, options: {payoffs: matching_pennies}, heldout: true}
  prisoners_dilemma: {name: matrix_game, options: {payoffs: prisoners_dilemma}, heldout: true}

trial:
  episodes: 3
  memory: history

warmup:
  teacher: best_response
  played_by: student        # The teacher's own moves would give the answer away.
  steps: 400
  trials: 256
  minibatches: 4
  replays: 3
  learning_rate: 0.003
  decay: true

rollout:
  groups: 64
  group_size: 4

credit:
  reward: cumulative
  baseline: matched
  divide_by_std: false
  gamma_step: 1             # A probe in the first episode is paid for in the last.
  gamma_episode: 1

train:
  horizon: 0
  minibatches: 1
  entropy_target: null
  iterations: 40
  learning_rate: 0.0003
  entropy: 0.05

evaluate:
  trials: 512
