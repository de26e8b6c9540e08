# A small model learns to tell its opponents apart in rock-paper-scissors, on a laptop's CPU.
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

population:                 # These play rps. Delete this section to change the game, which then supplies its own.
  train:
    - {name: rock_85}
    - {name: paper_85}
    - {name: scissors_85}
    - {name: cycler, weight: 1.5}
    - {name: cycler_backwards, weight: 1.5}
  heldout:
    - {name: rock_70}       # Other settings of the kinds that it trains against.
    - {name: paper_70}
    - {name: scissors_70}
    - {name: rock_100}
    - {name: paper_100}
    - {name: scissors_100}
    - {name: cycler_70, kind: cycler, options: {p: 0.7}}
    - {name: cycler_85, kind: cycler, options: {p: 0.85}}
    - {name: backwards_70, kind: cycler_backwards, options: {p: 0.7}}
    - {name: backwards_85, kind: cycler_backwards, options: {p: 0.85}}
    - {name: two_favourites, apart: true}   # Kinds that it never meets.
    - {name: counter, apart: true}

rollout:
  style: direct
  max_reply_tokens: 6

warmup:
  steps: 15                 # Supervised, on notes alone: a model this small does not write true ones unaided.

evaluate:
  trials: 256               # Per opponent.
  temperature: 0.7

league:
  cron: "0 2 * * *"         # When `mage-pipeline serve` plays it.
  timezone: UTC
