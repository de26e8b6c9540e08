"""The one evaluation: an agent and its controls play the same trials. The command and the flow both run it."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import groupby
from typing import Any

from mage_pipeline.core.rollout import check_failures, play_trials, report_failures
from mage_pipeline.core.types import Matchup, Trial
from mage_pipeline.engines import Engine
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.envs.registry import opponent_kinds
from mage_pipeline.errors import InputError, MageError, suggest
from mage_pipeline.evaluation.controls import MEMORY_CONTROLS, choose_controls, injected_memories
from mage_pipeline.evaluation.exploitability import exploitability
from mage_pipeline.evaluation.results import score
from mage_pipeline.experiment import Experiment, GameSetup
from mage_pipeline.experiment.base_model import base_model
from mage_pipeline.experiment.trials import PlayerRef, evaluation_matchups, load_player, new_trials
from mage_pipeline.log import warn
from mage_pipeline.prompts import PastEpisode
from mage_pipeline.storage.agents import find_checkpoint
from mage_pipeline.storage.checkpoint import Weights

Summary = dict[str, Any]
"""What summary.json holds: an agent's results, and for a control, the agent's lead over it."""

Evaluated = tuple[Summary, dict[str, Summary], list[Trial]]
"""The agent's summary, those of its controls, and the agent's trials."""

Memories = Sequence[list[PastEpisode]]

_MEMORY_KEYS = ("trial", "memory"), ("trial", "max_memories"), ("rollout", "note_form")


class Evaluation:
    """In one game. The flow overrides `play`, `score` and `exploitability`, to run them as cached tasks."""

    def __init__(self, setup: GameSetup, engine: Engine, matchups: Sequence[Matchup]) -> None:
        self.setup, self.engine, self.matchups = setup, engine, matchups

    def run(self, agent: PlayerRef, controls: Mapping[str, PlayerRef]) -> Evaluated:
        played, exploitable = self._play_enough("trained", agent, ()), self.exploitability("trained", agent)
        summary, summaries = self.score("trained", played, played) | {"exploitability": exploitable}, {}
        del summary["lead"]
        for name, control in controls.items():
            memories = injected_memories(self.setup, name, played) if name in MEMORY_CONTROLS else ()
            summaries[name] = self.score(name, self._play_enough(name, control, memories), played)
            # Memory plays no part in the first episode, which exploitability is about.
            summaries[name]["exploitability"] = exploitable if memories else self.exploitability(name, control)
        return summary, summaries, played

    def play(self, name: str, agent: PlayerRef, memories: Memories) -> list[Trial]:
        trials = new_trials([self.setup], self.engine, agent, self.matchups, evaluating=True)
        inject(trials, memories)
        play_trials(trials, self.setup.settings.evaluation_episodes)
        return trials

    def score(self, name: str, trials: Sequence[Trial], trained: Sequence[Trial]) -> Summary:
        return score(self.setup.settings, trials, trained)

    def exploitability(self, name: str, agent: PlayerRef) -> float | None:
        return exploitability(self.setup, load_player(self.setup, self.engine, agent))

    def _play_enough(self, name: str, agent: PlayerRef, memories: Memories) -> list[Trial]:
        """Each opponent must keep enough trials for a result of its own."""
        check_failures(trials := self.play(name, agent, memories))
        for _, own in groupby(trials, lambda trial: trial.matchup.opponent):
            check_failures(list(own), least_left=2)
        report_failures(trials)
        return trials


def inject(trials: Sequence[Trial], memories: Memories) -> None:
    for trial, episodes in zip(trials, memories, strict=False):
        trial.agent.memory.episodes, trial.agent.memory.is_injected = episodes, True


def evaluate_games(experiment: Experiment, agent: PlayerRef, controls: bool = False) -> dict[str, Evaluated]:
    """Evaluate in this process, game by game."""
    checkpoint, games = agent.checkpoint if isinstance(agent, Weights) else None, {}
    before = checkpoint and checkpoint.peek()
    with closing(AutoEngine(experiment.settings)) as engine:
        for setup in experiment.games:
            chosen = choose_controls(setup, agent) if controls else {}
            games[setup.label] = Evaluation(setup, engine, evaluation_matchups(setup)).run(agent, chosen)
    if checkpoint and checkpoint.peek() != before:
        raise MageError(f"{checkpoint} was replaced while it played. Evaluate it again.")
    return games


def find_player(experiment: Experiment, name: str, flag: str) -> PlayerRef:
    """`name` is `base`, the name of an opponent, guest or kind, or a checkpoint. `flag` is what gave it."""
    first = experiment.games[0].game
    names = dict.fromkeys(["base", *opponent_kinds(first.environment), *first.opponents])
    if name == "base":
        return Weights(base_model(experiment))
    if name in names:
        for setup in experiment.games:  # A kind may need options, and then this says so.
            setup.game.opponent(name, f"{flag}, in {setup.label}" if setup.label else flag)
        return name
    if not (checkpoint := find_checkpoint(name)).folder.is_dir():
        raise InputError(f"{flag}: '{name}' is neither a checkpoint folder nor a known player. {suggest(name, names)}")
    state, settings = checkpoint.read_state(), experiment.settings.model_dump(mode="json")
    for section, key in _MEMORY_KEYS if state.spec else ():
        if (trained := state.spec["settings"][section][key]) != (here := settings[section][key]):
            warn(f"{name} was trained with {section}.{key} '{trained}', and plays here with '{here}'.")
    return Weights(state.model, checkpoint)
