# A study starts from a preset, and each of its variants is in variants.yaml. The others are compared with the first.
seeds: [0, 1, 2]

doors:
  preset: presets/tiny-doors.yaml
  variants: [mage, lamer, gigpo, grpo, reward_single]

rps:
  preset: presets/tiny-rps.yaml
  changes: {population: {heldout: []}, evaluate: {trials: 512}}
  variants: [mage, lamer, gigpo, grpo]

kuhn_poker:
  preset: presets/tiny-kuhn-replayed.yaml
  changes: {population: {heldout: []}}
  variants:
    - mage
    - lamer
    - reward_single
    - reward_final
    - one_opponent
    - mixed_groups
    - baseline_episode_anchor
    - baseline_matched
    - baseline_opponent_running
    - baseline_global

dilemma:                    # The first sixth of the preset's iterations, in which it learns most.
  preset: presets/tiny-dilemma.yaml
  changes:
    credit: {gamma_step: 0.95, gamma_episode: 0.9}    # Without discounts, `mage` would be much like `reward_final`.
    train: {iterations: 30, publish: last}
    validation: {every: 0}
    evaluate: {trials: 4}
  split: heldout
  variants: [mage, lamer, reward_final, grpo, narrow_pool, baseline_matched]
