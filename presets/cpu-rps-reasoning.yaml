# The paper's recipe on a CPU: SmolLM2-135M thinks in free text, answers in tags and writes its own reflections.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: rps

trial:
  episodes: 2               # A third costs four times as much, since its prompts share so little.
  memory: reflection

rollout:
  groups: 72                # A group shares its opponent's throws, so few groups make a noisy gradient.
  group_size: 4
  style: reasoning
  thinking: false           # This model has no thinking mode. It thinks before its tag.
  max_reply_tokens: 36

credit:
  reward: differential
  baseline: paper
  gamma_step: 0.95
  gamma_episode: 0.6
  divide_by_std: false

warmup:
  teacher: random           # It learns the format and true notes, and nothing about what to throw.
  thoughts: true
  steps: 24
  trials: 24
  learning_rate: 0.001
  decay: true

train:
  horizon: 0
  minibatches: 1
  iterations: 30
  learning_rate: 0.0002
  pull: 0.15                # Without it, one throw dies out before the model can tell two notes apart.
  entropy: 0.0              # A bonus would spoil the thoughts and the tags.
  note_entropy: 0.0

evaluate:
  trials: 64                # The untrained control is slow, since its replies all differ.
