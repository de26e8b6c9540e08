"""Settings together with everything that they name, checked and read once. Later edits to files cannot reach a run."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from mage_pipeline.config import ChatConfig, OpponentConfig, Settings, parse
from mage_pipeline.envs import Environment, Family, Opponent
from mage_pipeline.envs.composite import includes
from mage_pipeline.envs.registry import build_opponent, load_environment, opponent_kinds
from mage_pipeline.errors import InputError, suggest
from mage_pipeline.files import digest_of, replacing
from mage_pipeline.models.checkpoint import digest_adapter
from mage_pipeline.models.source import TINY_MODELS
from mage_pipeline.params import Overrides, read_params
from mage_pipeline.plugins import load_plugin
from mage_pipeline.prompts import Template, load_template

ALL = "all"
"""In results, the name of a whole split."""

SNAPSHOT = "snapshot-"
"""With its iteration, the name of an earlier self of the agent."""

Traits = dict[str, Any]
"""What sets a learner apart: some of `TUNED`, and the text of its own `prompts` by phase."""
TUNED = {"temperature": "rollout", "entropy": "train", "learning_rate": "train"}
"""Each with its section."""

_Pool = list[tuple[OpponentConfig, Opponent | ChatConfig]]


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

    def pool(self, split: str) -> Sequence[OpponentConfig]:
        return self.settings.population.pool(split)

    @property
    def seats(self) -> Sequence[int]:
        return self.settings.trial.seats or ()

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
    with _blaming("env.name"):
        game, game_digest = load_environment(settings.env.name)
    options = parse(game.Options, settings.env.options, "env.options")
    train, heldout, guests = _load_pools(game, settings)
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

    learners = _load_learners(settings, game)
    if own_prompts := [each["prompts"] for each in learners if "prompts" in each]:
        digests["learners.members"] = digest_of(own_prompts)

    credit_function = None
    if settings.credit.function:
        with _blaming("credit.function"):
            credit_function, digests["credit.function"] = load_plugin(settings.credit.function)
            if not callable(credit_function):
                raise InputError(f"{settings.credit.function} is not a function.")

    seats = sorted(set(settings.trial.seats or game.agent_seats or range(game.seats)))
    if seats[-1] >= game.seats:
        raise InputError(f"trial.seats: this game has no seat {seats[-1]}. Seats count from 0.")
    _check_combinations(settings, seats)
    resolved = settings.changed(
        env={
            "options": options.model_dump(mode="json"),
            "max_turns": settings.env.max_turns or game.max_turns,
            "reward_scale": settings.env.reward_scale or game.reward_scale,
        },
        trial={"seats": seats, "redeal": game.redeal if settings.trial.redeal is None else settings.trial.redeal},
        population={"train": _spell_out(train), "heldout": _spell_out(heldout), "guests": _spell_out(guests)},
        rollout={"engine": _check_engine(settings), "max_reply_tokens": settings.rollout.reply_limit},
        credit={"length_limit": settings.credit.length_limit or settings.rollout.reply_limit},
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
    )
    experiment.player(settings.league.anchor, "league.anchor")
    for name in settings.league.players or ():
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


def _check_combinations(settings: Settings, seats: Sequence[int]) -> None:
    if settings.snapshots.every and len(seats) < 2:
        raise InputError("snapshots.every: a snapshot takes the other seat, so the agent must train in two seats.")
    if settings.snapshots.every and settings.train.method == "full":
        raise InputError("snapshots.every: snapshots are adapters, and train.method is 'full'.")
    if settings.rollout.note_form and settings.warms_up:
        raise InputError("rollout.note_form: the warm-up teaches free notes only. Set warmup.steps to 0.")


def _check_engine(settings: Settings) -> str:
    """`auto` stays where the choice is the machine's."""
    engine = "server" if settings.rollout.engine == "auto" and settings.vllm.urls else settings.rollout.engine
    if engine == "server" and not settings.vllm.urls:
        raise InputError("vllm.urls: rollout.engine 'server' needs at least one.")
    if engine == "server" and settings.train.method == "full":
        raise InputError("train.method: a vLLM server takes adapters only. For 'full', use rollout.engine 'vllm'.")
    if engine in ("server", "vllm") and settings.model.name in TINY_MODELS:
        raise InputError(f"rollout.engine: vLLM cannot load the built-in {settings.model.name}.")
    return engine


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _load_pools(game: type[Environment], settings: Settings) -> tuple[_Pool, _Pool, _Pool]:
    given = settings.population
    train = _load_pool(game, game.train_pool if given.train is None else given.train, "population.train")
    heldout = _load_pool(game, game.heldout_pool if given.heldout is None else given.heldout, "population.heldout")
    if not any(config.counts for config, _ in train):
        raise InputError("population.train: needs an opponent with a weight above 0 that is not set apart.")

    if game.seats == 1 and any(isinstance(build_opponent(game, each, ""), Family) for each in game.train_pool):
        for config, _ in (each for each in train + heldout if not isinstance(each[1], Family)):
            raise InputError(f"population: '{config.name}' is a player, and this game's pools hold families of tasks.")

    unseen = []
    for config, opponent in heldout:
        twin = next((seen.name for seen, other in train if seen.name == config.name or includes(other, opponent)), None)
        if twin is None:
            unseen.append((config, opponent))
        elif given.heldout is not None:  # The game's own list just gives way to the user's training pool.
            raise InputError(f"population.heldout: '{config.name}' is also in the training pool, as '{twin}'.")
    guests = _load_pool(game, given.guests, "population.guests")
    for name in sorted({config.name for config, _ in guests} & {config.name for config, _ in train + unseen}):
        raise InputError(f"population.guests: '{name}' is already the name of an opponent.")
    return train, unseen, guests


def _load_pool(game: type[Environment], configs: Sequence[OpponentConfig], key: str) -> _Pool:
    for index, config in enumerate(configs):
        if config.name in (ALL, *(other.name for other in configs[:index])) or config.name.startswith(SNAPSHOT):
            raise InputError(f"{key}[{index}].name: '{config.name}' is taken. Give this opponent another name.")
    return [(config, build_opponent(game, config, f"{key}[{index}]")) for index, config in enumerate(configs)]


def _spell_out(pool: _Pool) -> list[dict[str, Any]]:
    return [
        config.model_dump() | {"kind": config.kind or config.name, "options": opponent.model_dump(mode="json")}
        for config, opponent in pool
    ]
