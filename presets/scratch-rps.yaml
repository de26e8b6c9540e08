# A model from scratch learns to tell favourites from cyclers in rock-paper-scissors. It needs no download.
model:
  name: scratch

env:
  name: rps

population:
  train:
    - {name: rock_85}
    - {name: paper_85}
    - {name: scissors_85}
    - {name: cycler, weight: 1.5}
    - {name: cycler_backwards, weight: 1.5}
  heldout: []

evaluate:
  trials: 1024
