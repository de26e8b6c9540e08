# SmolLM2-135M against the paper's pool. The cards are replayed, and every episode is played.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: kuhn_poker
  reward_scale: 1

trial:
  episodes: 3
  redeal: false
  stop_on_success: false
  memory: history

rollout:
  groups: 32
  group_size: 4

credit:
  baseline: matched

train:
  iterations: 100
  learning_rate: 0.00015
  entropy: 0.1
  pull: 0.15

evaluate:
  trials: 2048
