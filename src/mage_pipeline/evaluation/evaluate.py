"""The one evaluation: an agent and its controls play the same trials. The command and the flow both run it."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from mage_pipeline.config.games import prefix
from mage_pipeline.engines import Engine
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.envs.pools import rebuild_met
from mage_pipeline.envs.registry import opponent_kinds
from mage_pipeline.errors import InputError, MageError, suggest
from mage_pipeline.evaluation.controls import MEMORY_CONTROLS, choose_controls, lend_memories
from mage_pipeline.evaluation.exploitability import exploitability
from mage_pipeline.evaluation.results import score
from mage_pipeline.log import warn
from mage_pipeline.rollout.base_model import base_model
from mage_pipeline.rollout.experiment import Experiment, without_met
from mage_pipeline.rollout.lineup import Contestant, against_pool, load_player
from mage_pipeline.rollout.matchups import evaluation_matchups
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.storage.files import FORMAT
from mage_pipeline.storage.rollouts import Rollouts

R = TypeVar("R")
Summary = dict[str, Any]
"""What summary.json holds: an agent's results, and for a control, the agent's lead over it."""


class Stages(NamedTuple, Generic[R]):
    """The parts of an evaluation, over rollouts of type R. Each is first given the name of the agent or control."""

    play: Callable[[str, Contestant, R], R]
    lend_memories: Callable[[str, R], R]
    score: Callable[[str, R, R], Summary]
    exploitability: Callable[[str, Contestant], float | None]


def run_evaluation(
    stages: Stages[R], agent: Contestant, controls: Mapping[str, Contestant], matchups: R
) -> tuple[Summary, dict[str, Summary], R]:
    """Returns the agent's summary, those of its controls, and the agent's rollouts."""
    played, exploitable = stages.play("trained", agent, matchups), stages.exploitability("trained", agent)
    summary, summaries = stages.score("trained", played, played) | {"exploitability": exploitable}, {}
    del summary["lead"]
    for name, control in controls.items():
        if name in MEMORY_CONTROLS:  # Memory plays no part in the first episode, which exploitability is about.
            rollouts, own = stages.play(name, control, stages.lend_memories(name, played)), exploitable
        else:
            rollouts, own = stages.play(name, control, matchups), stages.exploitability(name, control)
        summaries[name] = stages.score(name, rollouts, played) | {"exploitability": own}
    return summary, summaries, played


def evaluate_agent(experiment: Experiment, name: str, controls: bool = False) -> Summary:
    """Evaluate in this process. If asked for, what controls.json holds comes under the key `controls`."""
    agent = find_contestant(experiment, name, "--agent")
    parts = unseen_by(agent, experiment).parts
    checkpoint = agent.checkpoint if isinstance(agent, Weights) else None
    before = checkpoint and checkpoint.peek()
    with closing(AutoEngine(experiment.settings)) as engine:
        games = {label: _evaluate_game(part, engine, agent, controls) for label, part in parts.items()}
    if checkpoint and checkpoint.peek() != before:
        raise MageError(f"{checkpoint} was replaced while it played. Evaluate it again.")
    return {"format": FORMAT, "games": games} if experiment.by_game else games[""]


def _evaluate_game(experiment: Experiment, engine: Engine, agent: Contestant, controls: bool) -> Summary:
    def play(_: str, contestant: Contestant, rollouts: Rollouts) -> Rollouts:
        referee = against_pool(experiment, load_player(experiment, engine, contestant))
        return referee.play(rollouts, experiment.settings.evaluation_episodes, by_opponent=True)

    stages = Stages(
        play,
        lambda control, played: lend_memories(experiment, control, played),
        lambda _, rollouts, played: score(experiment.settings, rollouts, played),
        lambda _, contestant: exploitability(experiment, load_player(experiment, engine, contestant)),
    )
    chosen = choose_controls(experiment, agent) if controls else {}
    summary, summaries, _ = run_evaluation(stages, agent, chosen, Rollouts(evaluation_matchups(experiment)))
    return summary | ({"controls": summaries} if controls else {})


def find_contestant(experiment: Experiment, name: str, flag: str) -> Contestant:
    """`name` is `base`, the name of an opponent, guest or kind, or a checkpoint folder. `flag` is what gave it."""
    names = dict.fromkeys(["base", *opponent_kinds(experiment.game.environment), *experiment.game.opponents])
    if name == "base":
        return Weights(base_model(experiment))
    if name in names:
        for label, part in experiment.parts.items():  # A kind may need options, and then this says so.
            part.game.opponent(name, flag + f", in {label}" * bool(label))
        return name
    if not Path(name).is_dir():
        raise InputError(f"{flag}: '{name}' is neither a checkpoint folder nor a known player. {suggest(name, names)}")
    checkpoint = Checkpoint(Path(name))
    return Weights(checkpoint.read_state().model, checkpoint)


def unseen_by(agent: Contestant, experiment: Experiment) -> Experiment:
    """The experiment without the held-out opponents that the agent's checkpoint has trained against."""
    if not (isinstance(agent, Weights) and agent.checkpoint):
        return experiment
    met, parts = agent.checkpoint.opponents_met(), {}
    for label, part in experiment.parts.items():
        unseen, twins = without_met(part, rebuild_met(part.game, met))
        if twins:
            names = ", ".join(prefix(label) + name for name in twins)
            warn(f"{agent.checkpoint} was trained against {names}, so those are not held out.")
        if unseen.pool("train") or unseen.pool("heldout"):
            parts[label] = unseen
    is_same = all(parts.get(label) is part for label, part in experiment.parts.items())
    return experiment if is_same else experiment.with_parts(parts)
