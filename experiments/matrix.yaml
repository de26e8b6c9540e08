# A study starts from a preset, and each of its variants is in variants.yaml. The others are compared with the first.
seeds: [0, 1, 2, 3, 4]

doors:
  preset: presets/tiny-doors.yaml
  variants: [recipe, differences, lamer, grpo]

kuhn_poker:
  preset: presets/tiny-kuhn.yaml
  changes: {population: {heldout: []}, train: {horizon: 100}, evaluate: {trials: 2048}}
  variants: [recipe, differences, lamer, grpo]

dilemma:
  preset: presets/tiny-dilemma.yaml
  changes: {trial: {episodes: 3, memory: history}, train: {horizon: 24}, evaluate: {trials: 4, episodes: 3}}
  split: heldout
  variants: [recipe, differences, lamer, grpo]
