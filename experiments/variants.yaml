# Each is what it changes in a params file. The matrix scales rollout.group_size, so that all play as many episodes.

# Methods
mage: {credit.reward: differential, credit.baseline: paper}
lamer: {credit.reward: cumulative, credit.baseline: paper}
gigpo: {trial.episodes: 1, trial.memory: none, credit.reward: single, credit.baseline: paper}
grpo: {trial.episodes: 1, trial.memory: none, credit.reward: single, credit.baseline: episode_anchor,
       credit.step_weight: 0, credit.divide_by_std: true}

# Methods that leave the weights alone. They need a model that can already follow the game.
react: {train.iterations: 0, warmup.steps: 0, rollout.style: reasoning, trial.memory: none}
reflexion: {train.iterations: 0, warmup.steps: 0, rollout.style: reasoning, trial.memory: reflection}
memento: {train.learning_rate: 0, warmup.steps: 0, rollout.style: reasoning, trial.memory: history, bank.size: 4096}
amem: {train.learning_rate: 0, warmup.steps: 0, rollout.style: reasoning, trial.memory: history,
       bank.kind: amem, bank.size: 4096, bank.shown: 10}

# Ablations of MAGE
reward_single: {credit.reward: single, credit.baseline: paper}
reward_final: {credit.reward: final, credit.baseline: paper, credit.gamma_step: 1, credit.gamma_episode: 1}
one_opponent: {credit.baseline: paper, population.train: [{name: intermediate}]}
narrow_pool: {credit.baseline: paper, credit.reward: differential,
              population.train: [{name: two_states, kind: machines, options: {states: 2, spare_library: true}, weight: 5},
                                 {name: one_state, kind: machines, options: {states: 1, spare_library: true}}]}
mixed_groups: {credit.baseline: paper, sampling.mix_groups: true}
baseline_episode_anchor: {credit.baseline: episode_anchor}
baseline_matched: {credit.baseline: matched}
baseline_opponent_running: {credit.baseline: opponent_running}
baseline_global: {credit.baseline: global}
