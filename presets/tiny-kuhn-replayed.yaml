# Kuhn poker with the same cards in every episode of a trial. The ablations in experiments/ start from this.
model:
  name: tiny-llama

lora:
  modules: [q_proj, k_proj, v_proj, o_proj, up_proj, down_proj]

env:
  name: kuhn_poker
  reward_scale: 1

trial:
  episodes: 3
  redeal: false
  memory: history

rollout:
  groups: 32
  group_size: 8

train:
  iterations: 50
  learning_rate: 0.002
  entropy: 0.05
  pull: 0.1

evaluate:
  trials: 768
