# The paper's ALFWorld run: Qwen3-4B, fully tuned on eight 80 GB GPUs. It has not been run.
model:
  name: Qwen/Qwen3-4B
  device: cuda

env:
  name: alfworld            # After `make install-alfworld` and `alfworld-download`.
  options:
    data: ~/.cache/alfworld

trial:
  episodes: 3
  redeal: false
  stop_on_success: true
  memory: reflection

rollout:
  groups: 8
  group_size: 8
  style: reasoning
  thinking: true
  max_prompt_tokens: 4096
  max_reply_tokens: 1024

ray:
  address: local            # A vLLM engine on each GPU.

credit:
  reward: differential
  baseline: paper
  gamma_step: 0.95
  gamma_episode: 0.6
  divide_by_std: false
  invalid_penalty: 0.5
  length_penalty: 0

warmup:
  steps: 0

train:
  method: full
  horizon: 0
  iterations: 150
  learning_rate: 0.000001
  weight_decay: 0.01
  minibatch_steps: 64
  entropy_target: null
  pull: 0.0
  entropy: 0.001
  note_entropy: 0.001
  kl: 0.0
  pack_tokens: 16384
  processes: 8
  strategy: fsdp
  checkpoint_every: 10
  keep_checkpoints: 2

evaluate:
  trials: 128
  temperature: 0.7
  top_p: 0.8
  top_k: 20
