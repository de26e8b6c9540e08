# SmolLM2-135M against the paper's pool. The cards are replayed, and every episode is played.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: kuhn_poker

trial:
  episodes: 3
  redeal: false
  stop_on_success: false

train:
  horizon: 100

evaluate:
  trials: 2048
