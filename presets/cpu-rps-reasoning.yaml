# The paper's recipe on a CPU: SmolLM2-135M thinks in free text, answers in tags and writes its own reflections.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: rps

trial:
  episodes: 3
  memory: reflection

rollout:
  groups: 24
  group_size: 8
  style: reasoning
  thinking: false           # This model has no thinking mode. It thinks before its tag.
  max_reply_tokens: 48

credit:
  reward: differential
  baseline: paper

warmup:
  teacher: random           # It learns the format and true notes, and nothing about what to throw.
  thoughts: true
  steps: 40
  learning_rate: 0.001
  decay: true

train:
  iterations: 40
  learning_rate: 0.0002
  entropy: 0.0
  note_entropy: 0.0

evaluate:
  trials: 256
