# The paper's style on a CPU: SmolLM2-135M thinks in free text, answers in tags and writes its own reflections.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: rps

trial:
  episodes: 2               # A third costs four times as much, since its prompts share so little.

rollout:
  style: reasoning
  thinking: false           # This model has no thinking mode. It thinks before its tag.
  max_reply_tokens: 36

warmup:
  teacher: random           # It learns the format and true notes, and nothing about what to throw.
  thoughts: true
  steps: 30

train:
  horizon: 24

evaluate:
  trials: 64                # The untrained control is slow, since its replies all differ.
