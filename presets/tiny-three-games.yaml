# One model from scratch learns three games at once. It needs no download.
model:
  name: scratch

games:
  rps:
    population: {heldout: []}
  doors: {}
  kuhn_poker:
    weight: 3               # Its rewards are the noisiest.
    reward_scale: 1
    population: {heldout: []}

trial:
  episodes: 3
  memory: history

rollout:
  groups: 160
  group_size: 4

credit:
  baseline: matched
  gamma_episode: 0.9        # At the paper's 0.6, asking for the door is credited little more than guessing.

train:
  iterations: 200
  learning_rate: 0.001
  entropy: 0.05
  pull: 0.03

evaluate:
  trials: 4096
