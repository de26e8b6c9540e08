# One model from scratch learns three games at once. It needs no download.
model:
  name: scratch

games:
  rps:
    population: {heldout: []}
  doors: {}
  kuhn_poker:
    weight: 3               # Its rewards are the noisiest.
    population: {heldout: []}

train:
  horizon: 200

evaluate:
  trials: 4096
