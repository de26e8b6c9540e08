"""Settings together with everything that they name, checked and read once. Later edits to files cannot reach a run."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from mage_pipeline.combinations import check_batches, check_combinations, choose_engine
from mage_pipeline.config import ChatConfig, OpponentConfig, Settings
from mage_pipeline.envs import Environment, Family, Opponent
from mage_pipeline.envs.endings import Ending, every_ending
from mage_pipeline.envs.likeness import Likeness
from mage_pipeline.envs.registry import build_opponent, load_environment, opponent_kinds
from mage_pipeline.errors import InputError, suggest
from mage_pipeline.files import digest_of, digest_path, replacing
from mage_pipeline.models.checkpoint import STATE, CheckpointState, digest_adapter
from mage_pipeline.models.source import TINY_MODELS
from mage_pipeline.origins import met_before, read_resumed
from mage_pipeline.params import Overrides, read_params
from mage_pipeline.plugins import load_plugin
from mage_pipeline.pools import load_pools, rebuild_met, spell_out
from mage_pipeline.prompts import Template, digest_template, load_template
from mage_pipeline.validation import parse, respell

Traits = dict[str, Any]
"""What sets a learner apart: some of `TUNED`, and the text of its own `prompts` by phase."""
TUNED = {"temperature": "rollout", "entropy": "train", "learning_rate": "train"}
"""Each with its section."""


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    """Resolved: the defaults that depend on the game or on other keys are filled in."""
    game: type[Environment]
    game_options: Any
    opponents: Mapping[str, Opponent | ChatConfig]
    templates: Mapping[str, Template]
    chat_templates: Mapping[str, Template]
    """For chat models, which reason whatever the agent's style."""
    learners: Sequence[Traits]
    """As they start."""
    credit_function: Callable[..., Any] | None
    digests: Mapping[str, str]
    """Of the files behind the settings, by the key that names each."""
    work: Path
    """The folder for resume state."""
    prepared: Path
    """The folder for games' data."""
    resumed: CheckpointState | None = None
    """The state of `train.resume_from`."""

    @cached_property
    def data_digest(self) -> str | None:
        digest = self.game(self.game_options).digest_data()
        return digest and digest_of(digest, self.digests["env.name"], self.settings.env.options)

    def prepare_data(self) -> Path:
        """The folder of the game's data, which is made on first need."""
        return self._data

    @cached_property
    def _data(self) -> Path:
        folder = self.prepared / (self.data_digest or "none")
        if self.data_digest and not folder.exists():
            self.work.mkdir(parents=True, exist_ok=True)
            with FileLock(self.work / ".preparing"):
                if not folder.exists():
                    with replacing(folder) as draft:
                        draft.mkdir()
                        self.game(self.game_options).prepare(draft)
        return folder

    def new_game(self, seed: int, opponent: str | None = None) -> Environment:
        """By default, for the first training opponent."""
        game = self.game(self.game_options)
        family = self.player(opponent or self.pool("train")[0].name, "the opponent")
        game.data, game.family = self.prepare_data(), family if isinstance(family, Family) else None
        game.reset(seed)
        return game

    @cached_property
    def endings(self) -> list[Ending]:
        """Every way that an episode can go, if the game is small enough to list them."""
        return every_ending(self.game, self.new_game)

    def pool(self, split: str) -> Sequence[OpponentConfig]:
        return self.settings.population.pool(split)

    @property
    def seats(self) -> Sequence[int]:
        return self.settings.trial.seats or ()

    def without_twins(self, seen: Sequence[tuple[str, Opponent | ChatConfig]]) -> tuple[Self, dict[str, str]]:
        """Without the held-out opponents that overlap any of those `seen`. Also gives the twin of each."""
        likeness, twins = Likeness(lambda: self.endings, self.settings.evaluation_episodes), {}
        for each in self.pool("heldout"):
            if twin := next((name for name, other in seen if likeness.meets(other, self.opponents[each.name])), None):
                twins[each.name] = twin
        if not twins:
            return self, twins
        unseen = [each.model_dump() for each in self.pool("heldout") if each.name not in twins]
        return replace(self, settings=self.settings.changed(population={"heldout": unseen})), twins

    def player(self, name: str, key: str) -> Opponent | ChatConfig:
        """An opponent or guest of the params file, or else a kind that the game offers. `key` is what named it."""
        if name in self.opponents:
            return self.opponents[name]
        if name not in (kinds := opponent_kinds(self.game)):
            raise InputError(f"{key}: no player is called '{name}'. {suggest(name, {**kinds, **self.opponents})}")
        return build_opponent(self.game, OpponentConfig(name=name), key)


def work_folder(out: Path | str) -> Path:
    return Path(os.environ.get("MAGE_WORK_DIR") or Path(out, ".work")).absolute()


def data_folder(out: Path | str) -> Path:
    return Path(out, "prepared", "data").absolute()


def load_experiment(params: Path | str, out: Path | str = "outputs", overrides: Overrides = None) -> Experiment:
    return resolve(read_params(Path(params), overrides), out)


def resolve(settings: Settings, out: Path | str = "outputs") -> Experiment:
    name = settings.env.name  # Paths and ids keep their letter case.
    settings = settings.changed(
        env={"name": name.lower() if name.isidentifier() else name},
        model={"name": respell(settings.model.name, TINY_MODELS)},
    )
    with _blaming("env.name"):
        game, game_digest = load_environment(settings.env.name)
    options = parse(game.Options, settings.env.options, "env.options")
    resumed = None
    if folder := settings.train.resume_from:
        with _blaming("train.resume_from"):
            resumed = read_resumed(settings, Path(folder))
        settings = settings.changed(train={"init_adapter": None})  # The checkpoint has taken its place.
        if settings.population.train is None:
            settings = settings.changed(population={"train": resumed.pool})
    train, heldout, guests = load_pools(game, settings)
    templates = {}
    for phase in ("play", "reflect"):
        with _blaming(f"prompts.{phase}"):
            templates[phase] = load_template(
                getattr(settings.prompts, phase), f"{settings.rollout.style}_{phase}", game
            )
    digests = {"env.name": game_digest} | {f"prompts.{phase}": each.digest for phase, each in templates.items()}
    chat_templates = templates
    if settings.rollout.style != "reasoning":
        chat_templates = {phase: load_template(None, f"reasoning_{phase}", game) for phase in templates}
    if any(isinstance(player, ChatConfig) for _, player in train + heldout):
        digests["chat prompt"] = chat_templates["play"].digest
    if settings.train.init_adapter:
        with _blaming("train.init_adapter"):
            digests["train.init_adapter"] = digest_adapter(Path(settings.train.init_adapter))

    if folder:
        digests["train.resume_from"] = digest_path(Path(folder, STATE))
    learners = _load_learners(settings, game)
    if own_prompts := [each["prompts"] for each in learners if "prompts" in each]:
        digests["learners.members"] = digest_of(
            [{phase: digest_template(source) for phase, source in each.items()} for each in own_prompts]
        )

    credit_function = None
    if settings.credit.function:
        with _blaming("credit.function"):
            credit_function, digests["credit.function"] = load_plugin(settings.credit.function)
            if not callable(credit_function):
                raise InputError(f"{settings.credit.function} is not a function.")

    seats = sorted(set(settings.trial.seats or game.agent_seats or range(game.seats)))
    if seats[-1] >= game.seats:
        raise InputError(f"trial.seats: this game has no seat {seats[-1]}. Seats count from 0.")
    check_combinations(settings, seats)
    check_batches(settings, len(train + heldout))
    players = [*(config.name for config, _ in train + heldout + guests), *opponent_kinds(game)]
    named = settings.league.players
    resolved = settings.changed(
        env={
            "options": options.model_dump(mode="json"),
            "max_turns": settings.env.max_turns or game(options).max_turns,
            "reward_scale": settings.env.reward_scale or game.reward_scale,
            "reward_range": settings.env.reward_range or game.reward_range,
        },
        trial={"seats": seats, "redeal": game.redeal if settings.trial.redeal is None else settings.trial.redeal},
        population={"train": spell_out(train), "heldout": spell_out(heldout), "guests": spell_out(guests)},
        rollout={"engine": choose_engine(settings), "max_reply_tokens": settings.rollout.reply_limit},
        credit={"length_limit": settings.credit.length_limit or settings.rollout.reply_limit},
        league={
            "anchor": respell(settings.league.anchor, players),
            "players": named and [respell(name, players) for name in named],
        },
    )
    opponents = {config.name: opponent for config, opponent in train + heldout + guests}
    experiment = Experiment(
        resolved,
        game,
        options,
        opponents,
        templates,
        chat_templates,
        learners,
        credit_function,
        digests,
        work_folder(out),
        data_folder(out),
        resumed,
    )
    trained_on = [(config.name, opponent) for config, opponent in train]
    for seen, complaint in (
        (trained_on, "is also in the training pool"),
        (rebuild_met(game, met_before(settings)), "was trained on by the weights that this run starts from"),
    ):
        experiment, twins = experiment.without_twins(seen)
        # The game's own list just gives way.
        for name, twin in twins.items() if settings.population.heldout is not None else ():
            raise InputError(f"population.heldout: '{name}' {complaint}, as '{twin}'.")
    experiment.player(resolved.league.anchor, "league.anchor")
    for name in resolved.league.players or ():
        experiment.player(name, "league.players")
    return experiment


def _load_learners(settings: Settings, game: type[Environment]) -> list[Traits]:
    members = settings.learners.members
    varied = [name for name in TUNED if any(getattr(member, name) is not None for member in members)]
    usual = {name: getattr(getattr(settings, TUNED[name]), name) for name in varied}
    learners = []
    for index, member in enumerate(members):
        traits = usual | member.model_dump(include={*TUNED}, exclude_none=True)
        for phase, path in member.prompts.model_dump(exclude_none=True).items():
            with _blaming(f"learners.members[{index}].prompts.{phase}"):
                traits.setdefault("prompts", {})[phase] = load_template(path, "", game).source
        learners.append(traits)
    return learners


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
