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
from mage_pipeline.rollout.players import Player, ScriptedPlayer
from mage_pipeline.rollout.series import play_trials
from mage_pipeline.tables import Result


def evaluate_agent(experiment: Experiment, agent: str) -> list[Result]:
    """`agent` is `base`, `random`, an opponent's name or a checkpoint folder."""
    player = _find_player(experiment, agent)
    episodes, _ = play_trials(experiment, player, evaluation_matchups(experiment), experiment.evaluation_episodes)
    return summarise(experiment, episodes)


def _find_player(experiment: Experiment, agent: str) -> Player:
    kinds = opponent_kinds(experiment.game)
    if agent == "base":
        return _model_player(experiment, None)
    if agent in experiment.opponents:
        return ScriptedPlayer(experiment.opponents[agent])
    if agent in kinds:
        return ScriptedPlayer(build_opponent(experiment.game, OpponentConfig(name=agent), "--agent"))
    if Path(agent).is_dir():
        return _model_player(experiment, Path(agent))
    names = dict.fromkeys(["base", *kinds, *experiment.opponents])
    raise InputError(f"--agent: '{agent}' is neither a checkpoint folder nor a known player. {suggest(agent, names)}")


def _model_player(experiment: Experiment, checkpoint: Path | None) -> Player:
    model = CheckpointState.read(checkpoint).model if checkpoint else pin_model(experiment.settings.model)
    # Scripted agents should not wait for torch.
    from mage_pipeline.models.policy import load_policy
    from mage_pipeline.rollout.agents import seat_model

    policy = load_policy(model, experiment.settings.model.device)
    policy.load_adapter(checkpoint)
    return seat_model(experiment, policy, evaluation=True)
