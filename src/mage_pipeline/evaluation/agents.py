"""Evaluating any agent by name, with no orchestrator."""

from pathlib import Path

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs.registry import build_opponent, opponent_kinds
from mage_pipeline.errors import InputError, suggest
from mage_pipeline.evaluation.results import summarise
from mage_pipeline.experiment import Experiment
from mage_pipeline.models.checkpoint import CheckpointState
from mage_pipeline.models.source import pin_model
from mage_pipeline.population.sampling import evaluation_matchups
from mage_pipeline.rollout.agents import seat_model
from mage_pipeline.rollout.chat_player import seat_opponent
from mage_pipeline.rollout.players import Player
from mage_pipeline.rollout.series import play_trials
from mage_pipeline.tables import Result


def evaluate_agent(experiment: Experiment, agent: str) -> list[Result]:
    """`agent` is `base`, `random`, the name of an opponent or guest, or a checkpoint folder."""
    player = _find_player(experiment, agent)
    episodes, _ = play_trials(experiment, player, evaluation_matchups(experiment), experiment.evaluation_episodes)
    return summarise(experiment, episodes)


def _find_player(experiment: Experiment, agent: str) -> Player:
    kinds = opponent_kinds(experiment.game)
    if agent == "base":
        return _model_player(experiment, None)
    if agent in experiment.opponents:
        return seat_opponent(experiment, agent, experiment.opponents[agent])
    if agent in kinds:
        return seat_opponent(experiment, agent, build_opponent(experiment.game, OpponentConfig(name=agent), "--agent"))
    if Path(agent).is_dir():
        return _model_player(experiment, Path(agent))
    names = dict.fromkeys(["base", *kinds, *experiment.opponents])
    raise InputError(f"--agent: '{agent}' is neither a checkpoint folder nor a known player. {suggest(agent, names)}")


def _model_player(experiment: Experiment, checkpoint: Path | None) -> Player:
    model = CheckpointState.read(checkpoint).model if checkpoint else pin_model(experiment.settings.model)
    # Scripted agents should not wait for torch.
    from mage_pipeline.engines.selection import open_engine
    from mage_pipeline.models.loading import load_codec

    engine = open_engine(experiment.settings, model, checkpoint)
    return seat_model(experiment, engine, load_codec(model), evaluation=True)
