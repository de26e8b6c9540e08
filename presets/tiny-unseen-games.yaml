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

warmup:
  teacher: best_response
  played_by: student        # The teacher's own moves would give the answer away.
  steps: 400
  trials: 256

train:
  horizon: 30

evaluate:
  trials: 512
