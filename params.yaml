# A small model learns to read its opponent in rock-paper-scissors, on a laptop's CPU.
# The manual's page on params explains every key. `mage-pipeline check` prints them all, with the defaults filled in.
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: rps                 # `mage-pipeline envs` lists the others. Your own is path/to/file.py:Class.

trial:
  episodes: 3
  stop_on_success: false
  memory: reflection        # The agent's own notes are all that it carries forward.

# The game supplies the training and held-out opponents. To choose your own:
# population:
#   train:
#     - {name: rock_85}
#     - {name: mild, kind: biased, options: {favourite: paper, p: 0.6}, weight: 2}

rollout:
  groups: 32
  group_size: 8
  style: direct
  max_reply_tokens: 6

credit:
  reward: differential
  baseline: matched

warmup:
  steps: 15                 # Supervised, on notes alone: a model this small does not write true ones unaided.

train:
  iterations: 80
  learning_rate: 0.0004
  entropy: 0.1
  note_entropy: 0.0         # A bonus here turns the notes into noise.
  pull: 0.1                 # Keeps every throw in play, so that a wrong habit can still be unlearned.
  kl: 0.0

evaluate:
  trials: 256               # Per opponent.
  temperature: 0.7

league:
  cron: "0 2 * * *"         # When `mage-pipeline serve` plays it.
  timezone: UTC
