# Qwen3-4B learns to read a poker opponent with a LoRA adapter, on one 24 GB card, which vLLM and the learner take in
# turn. docs/scale.md sizes it. It has not been run, so try `mage-pipeline estimate --groups 2` first.
model:
  name: Qwen/Qwen3-4B
  device: cuda

lora:
  rank: 32
  alpha: 64
  modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

env:
  name: kuhn_poker

trial:
  episodes: 3
  redeal: true              # Fresh cards, so that only opponent modelling can pay.
  stop_on_success: false

rollout:
  groups: 32                # A group shares its luck, so few groups make a noisy gradient.
  style: reasoning
  thinking: false           # It still reasons before its tag, in far fewer tokens.
  max_prompt_tokens: 2048
  max_reply_tokens: 768

credit:
  length_penalty: 1

train:
  learning_rate: 0.00001
  kl: 0.01
  pack_tokens: 8192

evaluate:
  trials: 256
