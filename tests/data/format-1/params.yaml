model: {name: tiny-llama}
lora: {rank: 1, alpha: 2}
trial: {episodes: 2}
population: {train: [{name: rock_85}], heldout: []}
rollout: {groups: 1, group_size: 4, max_reply_tokens: 3}
credit: {baseline: opponent_running}
train: {iterations: 1, learning_rate: 0.01}
evaluate: {trials: 2}
