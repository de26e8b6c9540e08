# A two-layer model with random weights learns to give up its first episode, and ask. It needs no download.
model:
  name: tiny-llama

lora:
  modules: [q_proj, k_proj, v_proj, o_proj, up_proj, down_proj]

env:
  name: doors

trial:
  episodes: 2
  memory: history

rollout:
  groups: 64
  group_size: 8

credit:
  gamma_episode: 0.9        # At the paper's 0.6, asking is credited little more than guessing.

train:
  iterations: 100
  learning_rate: 0.002
  entropy: 0.0              # A bonus would favour six doors over one question.
  pull: 0.08                # Keeps it asking until it has learned to use the answer.

evaluate:
  trials: 1024
