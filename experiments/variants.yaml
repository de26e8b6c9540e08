# Each is what it changes in a params file. The matrix scales rollout.group_size, so that all play as many episodes.

# Methods
recipe: {}
mage: {credit.reward: differential, credit.baseline: paper, credit.gamma_step: 0.95, credit.gamma_episode: 0.6,
       credit.divide_by_std: false, train.horizon: 0, train.entropy_target: null, train.pull: 0,
       train.entropy: 0.001, train.note_entropy: 0.001}
gigpo: {trial.episodes: 1, trial.memory: none, credit.reward: single, credit.baseline: paper, credit.gamma_step: 0.95}

# Other objectives, with the rest of the recipe
differences: {credit.reward: differential, credit.baseline: matched, credit.gamma_step: 0.95, credit.gamma_episode: 0.6}
lamer: {credit.reward: cumulative}
grpo: {trial.episodes: 1, trial.memory: none, credit.reward: single, credit.baseline: episode_anchor,
       credit.step_weight: 0, credit.divide_by_std: true}

# Methods that leave the weights alone. They need a model that can already follow the game.
react: {train.iterations: 0, warmup.steps: 0, rollout.style: reasoning, trial.memory: none}
reflexion: {train.iterations: 0, warmup.steps: 0, rollout.style: reasoning, trial.memory: reflection}
memento: {train.learning_rate: 0, warmup.steps: 0, rollout.style: reasoning, trial.memory: history, bank.size: 4096}
amem: {train.learning_rate: 0, warmup.steps: 0, rollout.style: reasoning, trial.memory: history,
       bank.kind: amem, bank.size: 4096, bank.shown: 10}

# Ablations of the recipe
reward_single: {credit.reward: single}
reward_final: {credit.early_weight: 0}
one_opponent: {population.train: [{name: intermediate}]}
narrow_pool: {population.train: [{name: two_states, kind: machines, options: {states: 2, spare_library: true}, weight: 5},
                                 {name: one_state, kind: machines, options: {states: 1, spare_library: true}}]}
mixed_groups: {sampling.mix_groups: true}
baseline_paper: {credit.baseline: paper}
baseline_episode_anchor: {credit.baseline: episode_anchor}
baseline_matched: {credit.baseline: matched}
baseline_opponent_running: {credit.baseline: opponent_running}
baseline_global: {credit.baseline: global}

# Memories, for a built-in model
notes: {trial.memory: reflection}
notes_without_credit: {trial.memory: reflection, credit.note_information: 0,
                       credit.function: "experiments/ablations.py:moves_only"}
