"""From a params file to the core's arguments. Here is all that the file names, checked and read once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

from mage_pipeline.config import OpponentConfig, Settings
from mage_pipeline.config.games import join_games
from mage_pipeline.config.sections import FrozenModel, Hyperparameters, PopulationConfig
from mage_pipeline.config.validation import respell
from mage_pipeline.core.matchups import PoolEntry
from mage_pipeline.envs import Opponent
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.pools import game_marks
from mage_pipeline.envs.registry import opponent_kinds
from mage_pipeline.extensions.demonstrations import Demonstration
from mage_pipeline.prompts.spec import AgentSpec

_GAME_FILES = ("env.name", "the game's data")


@dataclass(frozen=True)
class GameSetup:
    """One game of a run. Evaluation and the league need no more than this."""

    settings: Settings
    """The game's share, which reads like the settings of a run of this game alone. Every default is filled in."""
    game: Game
    spec: AgentSpec
    chat_spec: AgentSpec
    """The spec for chat models, which get the `reasoning` prompts whatever the agent's style."""
    digests: Mapping[str, str]
    """The digests of the files behind the settings, by the key that names each."""
    work: Path
    """The folder for resume state."""
    teacher: Opponent | FrozenModel | None = None
    demonstrations: Mapping[int, Demonstration] = field(default_factory=dict)
    """By the number of their line."""

    @property
    def label(self) -> str:
        return self.game.label

    def pool(self, split: str) -> Sequence[OpponentConfig]:
        return self.settings.population.pool(split)

    def own_training_pool(self) -> list[PoolEntry]:
        """As a run of this game alone would have it, whatever games are beside it."""
        return [PoolEntry(entry.name, self.game, entry.weight) for entry in self.pool("train")]

    def opponents_met(self) -> list[dict[str, Any]]:
        """A record of each opponent that training or validation plays, and of each player that the warm-up shows."""
        if not self.pool("train"):
            return []
        played, marks = (
            [*self.pool("train"), *(self.pool("validation") if self.settings.validates else ())],
            game_marks(self.game),
        )
        return [entry.model_dump(mode="json") | marks for entry in (*(e for e in played if e.weight), *self.shown())]

    def shown(self) -> list[OpponentConfig]:
        """The teacher and the demonstrations' opponents, as far as the game knows them."""
        names = {self.settings.warmup.teacher, *(shown.opponent for shown in self.demonstrations.values())}
        known = {kind: OpponentConfig(name=kind, kind=kind) for kind in opponent_kinds(self.game.environment)}
        known |= {entry.name: entry for split in PopulationConfig.model_fields for entry in self.pool(split)}
        return [known[name] for name in sorted({respell(name, known) for name in names if name} & known.keys())]


@dataclass(frozen=True)
class Experiment:
    """A run's games, with the training ones first, and what they share."""

    given: Settings
    games: Sequence[GameSetup]
    members: Sequence[Hyperparameters]
    """What each learner of the population starts with."""
    functions: Mapping[str, Callable[..., Any]]
    """The user's own, by the key that names each."""
    shared_digests: Mapping[str, str]

    @cached_property
    def settings(self) -> Settings:
        """The whole run's, with every default filled in."""
        by_label = {setup.label: setup.settings for setup in self.games}
        return join_games(self.given, by_label) if self.given.games else by_label[""]

    @property
    def digests(self) -> dict[str, str]:
        return dict(self.shared_digests) | {
            f"games.{setup.label}: {key}" if setup.label and key in _GAME_FILES else key: digest
            for setup in self.games
            for key, digest in setup.digests.items()
        }

    @property
    def trained_games(self) -> list[GameSetup]:
        return [setup for setup in self.games if setup.pool("train")]

    def setup(self, label: str = "") -> GameSetup:
        return {setup.label: setup for setup in self.games}[label]

    def pool(self, split: str) -> list[PoolEntry]:
        """The training or validation opponents. Of several games, each shares its weight among its own."""
        pool = []
        for setup in sorted(self.trained_games, key=attrgetter("label")):
            entries, game = setup.pool(split) or setup.pool("train"), setup.game
            share = self.given.games[game.label].weight / sum(entry.weight for entry in entries) if game.label else 1
            pool += [PoolEntry(game.prefix + entry.name, game, entry.weight * share) for entry in entries]
        return pool

    def beginning(self) -> dict[str, Any]:
        """The settings that act only as a run begins, by key. A checkpoint records them."""
        settings, teacher = self.settings, self.games[0].teacher
        options = teacher.identity if isinstance(teacher, FrozenModel) else teacher and teacher.model_dump(mode="json")
        warmup = {
            "demonstrations": self.digests.get("warmup.demonstrations"),
            "teacher": teacher and [settings.warmup.teacher, options],
            "steps": settings.warmup_steps,
        }
        warmup |= settings.warmup.model_dump(exclude={*warmup})
        keys = {f"warmup.{key}": value for key, value in warmup.items() if settings.warms_up}
        return keys | {"learners.members": [*self.members]}
