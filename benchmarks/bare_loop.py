"""An iteration of `tiny-dilemma`, at a smaller size, against a bare torch loop, on one thread.

The bare loop has the same model, games, opponents and optimiser steps. It gives each round one token, and keeps one
row for each trial. It has no prompts, tokenizer, time limits, records or checkpoints, and serves this game alone.
"""

import gc
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from math import ceil
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from torch import Tensor
from transformers import DynamicCache

from benchmarks.timing import now, seconds
from mage_pipeline.config.params import Overrides
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.core.types import Matchup, Metrics
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.envs import Opponent
from mage_pipeline.envs.composite import playing
from mage_pipeline.envs.games.dilemma.rules import ACTIONS
from mage_pipeline.envs.seeds import episode_seed
from mage_pipeline.experiment import Experiment, GameSetup
from mage_pipeline.experiment.base_model import base_model
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.experiment.trials import training_matchups
from mage_pipeline.models.loading import load_tokenizer
from mage_pipeline.models.source import ScratchConfig
from mage_pipeline.models.tiny import build_scratch_model
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.training.trainer import Trainer

PRESET = Path(__file__).parent.parent / "presets/tiny-dilemma.yaml"
_WORKLOAD = {
    "population.heldout": [],
    "trial.memory": "history",
    "trial.episodes": 3,
    "rollout.groups": 64,
    "train.epochs": 2,
}
_ITERATIONS = 6
_ROUND_TOKENS = {"CC": 1, "CD": 2, "DC": 3, "DD": 4}
_END = 5
_BONUS = 0.05


def measure(model: ModelConfig, overrides: Overrides = None, iterations: int = _ITERATIONS) -> dict[str, Any]:
    """The two take turns, and the first iteration of each is left out. The model is always the preset's."""
    experiment = load_experiment(PRESET, overrides=_WORKLOAD | (overrides or {}))
    threads, ours, bare = torch.get_num_threads(), list[Metrics](), list[float]()
    trainer = Trainer(experiment, source := base_model(experiment), [AutoEngine(experiment.settings)])
    network = build_scratch_model(ScratchConfig.of(source), load_tokenizer(source).backend)
    optimizer = torch.optim.AdamW(network.parameters(), experiment.settings.train.learning_rate, fused=True)
    torch.set_num_threads(1)
    gc.freeze()  # As the flows do.
    try:
        with TemporaryDirectory() as folder:
            checkpoints = [Checkpoint(Path(folder, str(number))) for number in range(iterations + 1)]
            trainer.start(checkpoints[0])
            for number, (before, after) in enumerate(pairwise(checkpoints), 1):
                started = now()
                ours.append(trainer.iterate(before, after)[1] | {"seconds": now() - started})
                bare.append(seconds(partial(bare_iteration, experiment, network, optimizer, number)))
    finally:
        torch.set_num_threads(threads)
    detail = {name: median(own[name] for own in ours[1:]) for name in ("seconds", "seconds/sampling", "seconds/update")}
    detail["bare_seconds"] = median(bare[1:])
    return {"vs_bare_loop": detail["seconds"] / detail["bare_seconds"], "vs_bare_loop_detail": detail}


def bare_iteration(experiment: Experiment, network: Any, optimizer: Any, iteration: int) -> Tensor:
    """Returns the reward of each trial's rounds."""
    settings, matchups = experiment.settings, training_matchups(experiment, iteration)
    tokens, moves, old_logprobs, rewards = _play(experiment.setup(), network, matchups)
    returns = rewards.flip(1).cumsum(1).flip(1).unflatten(0, (-1, settings.rollout.group_size))
    advantages = (returns - returns.mean(1, keepdim=True)).flatten(0, 1)
    advantages /= advantages.std()
    rounds = settings.env.options["rounds"]
    is_turn = torch.arange(tokens.shape[1]) % (rounds + 1) < rounds
    size = ceil(len(moves) / settings.train.minibatches)
    for _ in range(settings.train.epochs):
        for rows in torch.randperm(len(matchups)).split(size):
            logprobs = _logprobs(network, network.model(tokens[rows], use_cache=False).last_hidden_state[:, is_turn])
            ratio = (logprobs.gather(2, moves[rows, :, None])[..., 0] - old_logprobs[rows]).exp()
            gain = torch.minimum(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows])
            entropy = -(logprobs.exp() * logprobs).sum(2)
            optimizer.zero_grad()
            (-gain - _BONUS * entropy).mean().backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), settings.train.max_grad_norm)
            optimizer.step()
    return rewards


@torch.no_grad()
def _play(setup: GameSetup, network: Any, matchups: Sequence[Matchup]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The tokens that each trial saw, and its moves with their log-probabilities and rewards."""
    cache, tokens, moves, logprobs, rewards = DynamicCache(), list[list[int]](), [], [], []
    for episode in range(setup.settings.trial.episodes):
        games: list[Any] = [setup.game.start(episode_seed(own.world_seed, episode)) for own in matchups]
        scripts = [
            playing(cast(Opponent, setup.game.opponents[own.opponent]), own.world_seed, episode) for own in matchups
        ]
        rng, unread = Random(episode), len(tokens) - bool(tokens)
        tokens.append([_END] * len(games))
        while games[0].to_move() is not None:
            states = network.model(torch.tensor(tokens[unread:]).T, cache=cache).last_hidden_state
            odds = _logprobs(network, states[:, -1])
            moves.append(drawn := torch.multinomial(odds.exp(), 1))
            logprobs.append(odds.gather(1, drawn))
            unread, seen, paid = len(tokens), [], []
            for game, script, own, [move] in zip(games, scripts, matchups, drawn.tolist(), strict=True):
                before = game.score(own.seat)
                for seat in (0, 1):
                    game.step(ACTIONS["CD"[move]] if seat == own.seat else script.act(game, rng, ()))
                seen.append(_ROUND_TOKENS[game.moves[own.seat][-1] + game.moves[1 - own.seat][-1]])
                paid.append(game.score(own.seat) - before)
            tokens.append(seen)
            rewards.append(paid)
    return torch.tensor(tokens).T, torch.cat(moves, 1), torch.cat(logprobs, 1), torch.tensor(rewards).T


def _logprobs(network: Any, states: Tensor) -> Tensor:
    logits: Tensor = states @ network.lm_head.weight[:2].T
    return logits.log_softmax(-1)
