# The paper's Kuhn poker run: Qwen3-4B, fully tuned on eight 80 GB GPUs. docs/scale.md sizes it. It has not been run.
model:
  name: Qwen/Qwen3-4B
  device: cuda

env:
  name: kuhn_poker          # Its default opponents, weights and six turns are the paper's.

trial:
  episodes: 3
  redeal: false
  stop_on_success: true
  memory: reflection

rollout:
  groups: 16
  group_size: 8
  style: reasoning
  thinking: true
  max_prompt_tokens: 4096
  max_reply_tokens: 4096    # The authors' script has 8192.

ray:
  address: local            # A vLLM engine on each GPU.

credit:
  reward: differential
  baseline: paper
  gamma_step: 0.95
  gamma_episode: 0.6
  divide_by_std: false
  invalid_penalty: 0.5      # The authors' script has 2.
  length_penalty: 2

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
  kl: 0.1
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

league:
  publish_every: 50         # Each copy takes 16 GB.
