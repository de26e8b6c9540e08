# Qwen3-4B learns to adapt in tic-tac-toe with a LoRA adapter and the default recipe, on one 24 GB card.
# It has not been run at this size. docs/scale.md has the plan, and `mage-pipeline estimate` checks it.
model:
  name: Qwen/Qwen3-4B
  device: cuda

env:
  name: tic_tac_toe

rollout:
  style: reasoning
  thinking: false           # It still reasons before its tag, in far fewer tokens.
  max_prompt_tokens: 2048
  max_reply_tokens: 512

train:
  publish: best

validation:
  every: 10
  trials: 512

evaluate:
  trials: 128
