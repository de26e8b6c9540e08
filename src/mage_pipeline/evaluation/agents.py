"""Evaluating any agent by name, with no orchestrator."""

from pathlib import Path
from typing import Any

from mage_pipeline.envs.registry import opponent_kinds, random_player
from mage_pipeline.errors import InputError, suggest
from mage_pipeline.evaluation.controls import can_play_at_random, lend_memories, memory_controls
from mage_pipeline.evaluation.exploitability import exploitability
from mage_pipeline.evaluation.past import earlier_selves, unseen_by
from mage_pipeline.evaluation.results import Outcomes
from mage_pipeline.experiment import Experiment
from mage_pipeline.models.checkpoint import CheckpointState
from mage_pipeline.models.source import pin_model
from mage_pipeline.population.sampling import evaluation_matchups
from mage_pipeline.rollout.agents import seat_checkpoint
from mage_pipeline.rollout.chat_player import seat_opponent
from mage_pipeline.rollout.players import Player, ScriptedPlayer, Speaker
from mage_pipeline.rollout.series import play_trials
from mage_pipeline.rollout.trial import Trials


def evaluate_agent(experiment: Experiment, agent: str, controls: bool = False) -> dict[str, Any]:
    """What summary.json holds, and if asked, what controls.json holds, under `controls`."""
    experiment = as_evaluated(experiment, agent)
    settings, matchups = experiment.settings, evaluation_matchups(experiment)

    def play(player: Player, trials: Trials) -> Outcomes:
        return Outcomes(
            settings, play_trials(experiment, player, trials, settings.evaluation_episodes, evaluating=True)[0]
        )

    player, trials = find_player(experiment, agent, "--agent"), Trials(matchups)
    own = play(player, trials)
    summary: dict[str, Any] = own.summary() | {"exploitability": exploitability(experiment, player)}
    if not controls:
        return summary

    others: dict[str, tuple[Player, Trials]] = {}
    if can_play_at_random(experiment):
        others["random"] = ScriptedPlayer(random_player(experiment.game)), Trials(matchups)
    if _is_checkpoint(experiment, agent) and "base" in (selves := earlier_selves(Path(agent))):
        model = CheckpointState.read(Path(agent)).model
        others["base"] = seat_checkpoint(experiment, model, selves["base"]), Trials(matchups)
    for control in memory_controls(experiment) if isinstance(player, Speaker) else ():
        others[control] = player, Trials(matchups, lend_memories(experiment, control, trials))
    summary["controls"] = {}
    for control, (other, fresh) in others.items():
        outcomes = play(other, fresh)
        summary["controls"][control] = outcomes.summary() | {
            "exploitability": summary["exploitability"] if other is player else exploitability(experiment, other),
            "lead": [vars(row) for row in own.lead_over(outcomes)],
        }
    return summary


def as_evaluated(experiment: Experiment, agent: str) -> Experiment:
    return unseen_by(Path(agent), experiment) if _is_checkpoint(experiment, agent) else experiment


def find_player(experiment: Experiment, name: str, flag: str) -> Player:
    """`name` is `base`, `random`, the name of an opponent or guest, or a checkpoint folder."""
    if name == "base":
        return seat_checkpoint(experiment, pin_model(experiment.settings.model), None)
    if _is_checkpoint(experiment, name):
        return seat_checkpoint(experiment, CheckpointState.read(Path(name)).model, Path(name))
    if name not in (names := _names(experiment)):
        raise InputError(f"{flag}: '{name}' is neither a checkpoint folder nor a known player. {suggest(name, names)}")
    return seat_opponent(experiment, name, experiment.player(name, flag))


def _is_checkpoint(experiment: Experiment, name: str) -> bool:
    return name not in _names(experiment) and Path(name).is_dir()


def _names(experiment: Experiment) -> list[str]:
    return list(dict.fromkeys(["base", *opponent_kinds(experiment.game), *experiment.opponents]))
