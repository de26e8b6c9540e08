"""A params file with all that it names, checked and read once, so that later edits to files cannot reach a run."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mage_pipeline.config.combinations import check_batches, check_combinations, resolve_engine
from mage_pipeline.config.games import blaming_game, check_games, join_games, joint_pool, split_games
from mage_pipeline.config.params import Overrides, read_params
from mage_pipeline.config.plugins import load_plugin
from mage_pipeline.config.sections import (
    BUILT_IN_MODELS,
    SCRATCH,
    SCRATCH_SIZES,
    TUNED,
    ChatConfig,
    OpponentConfig,
    PopulationConfig,
    Settings,
    Traits,
)
from mage_pipeline.config.validation import parse, respell
from mage_pipeline.envs import Environment, Opponent
from mage_pipeline.envs.endings import BEST_RESPONSE, BestResponse
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.overlap import AnyOpponent, Overlap
from mage_pipeline.envs.pools import game_marks, load_pools, rebuild_met, spell_out
from mage_pipeline.envs.registry import full_name, load_environment, opponent_kinds
from mage_pipeline.errors import InputError, blaming
from mage_pipeline.rollout.demonstrations import Demonstration, read_demonstrations
from mage_pipeline.rollout.prompts import Template, digest_template, load_template
from mage_pipeline.rollout.spec import AgentSpec
from mage_pipeline.rollout.start import check_start, resolve_start
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import digest_of, digest_path

_GAME_FILES = ("env.name", "the game's data")


@dataclass(frozen=True)
class Experiment:
    """With several games, `game`, the specs and `teacher` are the first one's. Each of the `parts` has its own."""

    settings: Settings
    """The settings, with every default filled in that depends on the game or on other keys."""
    game: Game
    spec: AgentSpec
    chat_spec: AgentSpec
    """The spec for chat models, which get the `reasoning` prompts whatever the agent's style."""
    members: Sequence[Traits]
    """The traits that each learner of the population starts with."""
    credit_function: Callable[..., Any] | None
    digests: Mapping[str, str]
    """The digests of the files behind the settings, by the key that names each."""
    work: Path
    """The folder for resume state."""
    teacher: Opponent | ChatConfig | None = None
    demonstrations: Mapping[int, Demonstration] = field(default_factory=dict)
    """By the number of their line."""
    by_game: Mapping[str, "Experiment"] = field(default_factory=dict)

    @property
    def parts(self) -> Mapping[str, "Experiment"]:
        """An experiment of one game for each label under `games`. Without those, this one itself under ""."""
        return self.by_game or {"": self}

    @property
    def trained_parts(self) -> dict[str, "Experiment"]:
        return {label: part for label, part in self.parts.items() if part.pool("train")}

    def with_parts(self, parts: Mapping[str, "Experiment"]) -> "Experiment":
        return _combine(self.settings, parts)

    def pool(self, split: str) -> Sequence[OpponentConfig]:
        return joint_pool(self.settings, split) if self.by_game else self.settings.population.pool(split)

    def opponents_met(self) -> list[dict[str, Any]]:
        """A record of each opponent that training or validation plays, and of each player that the warm-up shows."""
        splits = ("train", "validation") if self.settings.validates else ("train",)
        return [
            entry.model_dump(mode="json") | marks
            for part in self.trained_parts.values()
            for marks in [game_marks(part.game)]
            for entry in (*(entry for split in splits for entry in part.pool(split) if entry.weight), *part.shown())
        ]

    def shown(self) -> list[OpponentConfig]:
        """The teacher and the demonstrations' opponents, as far as the game knows them."""
        names = {self.settings.warmup.teacher, *(shown.opponent for shown in self.demonstrations.values())}
        known = {kind: OpponentConfig(name=kind, kind=kind) for kind in opponent_kinds(self.game.environment)}
        known |= {entry.name: entry for split in PopulationConfig.model_fields for entry in self.pool(split)}
        return [known[name] for name in sorted({respell(name, known) for name in names if name} & known.keys())]

    def beginning(self) -> dict[str, Any]:
        """The settings that act only as a run begins, by key. A checkpoint records them."""
        teacher = self.teacher and self.teacher.model_dump(mode="json", exclude=ChatConfig.limits)
        warmup = {
            "demonstrations": self.digests.get("warmup.demonstrations"),
            "teacher": self.teacher and [self.settings.warmup.teacher, teacher],
            "steps": self.settings.warmup_steps,
        }
        warmup |= self.settings.warmup.model_dump(exclude={*warmup})
        keys = {f"warmup.{key}": value for key, value in warmup.items() if self.settings.warms_up}
        return keys | {"learners.members": [*self.members]}


def work_folder(out: Path | str) -> Path:
    return Path(os.environ.get("MAGE_WORK_DIR") or Path(out, ".work")).absolute()


def load_experiment(params: Path | str, out: Path | str = "outputs", overrides: Overrides = None) -> Experiment:
    return resolve(read_params(Path(params), overrides), out)


def resolve(given: Settings, out: Path | str = "outputs") -> Experiment:
    check_games(given)
    stated_lora = given.lora
    given = given.changed(model={"name": respell(given.model.name, BUILT_IN_MODELS)})
    given, digests = resolve_start(_resolve_model(given))
    if given.bank.kind == "amem" and Path(given.bank.embedder).is_dir():
        digests["bank.embedder"] = digest_path(Path(given.bank.embedder))
    parts = {}
    for label, settings in split_games(given).items():
        with blaming_game(label):
            parts[label] = _resolve_part(settings, {**digests}, out, label, not (label and given.games[label].heldout))
    check_batches(given, sum(len(part.pool(split)) for part in parts.values() for split in ("train", "heldout")))
    experiment = _combine(given, _compare_games(parts) if given.games else parts)
    check_start(given, stated_lora, experiment.beginning())
    return experiment


def _combine(whole: Settings, parts: Mapping[str, Experiment]) -> Experiment:
    if not whole.games:
        return parts[""]
    digests = {
        f"games.{label}: {key}" if key in _GAME_FILES else key: digest
        for label, part in parts.items()
        for key, digest in part.digests.items()
    }
    settings = join_games(whole, {label: part.settings for label, part in parts.items()})
    return replace(next(iter(parts.values())), settings=settings, digests=digests, by_game=parts)


def _compare_games(parts: Mapping[str, Experiment]) -> dict[str, Experiment]:
    """Mark the games that are trained on twice, and refuse one label that trains on what another holds out."""
    met = {label: part.opponents_met() for label, part in parts.items()}
    # Labels of one game mostly share their opponents, so each distinct one is compared once.
    distinct = {
        digest_of(entry | {"name": "", "weight": 1}): entry | {"name": label} for label in met for entry in met[label]
    }
    for label, part in parts.items():
        for name, other in twins_of(part, rebuild_met(part.game, distinct.values())).items():
            raise InputError(
                f"games.{label}: '{name}' is held out, and games.{other} trains on the same game against it."
            )
    names = {label: (full_name(part.game.config.name), part.game.variant) for label, part in parts.items()}
    counts = Counter(name for label, name in names.items() if met[label])
    return {
        label: replace(part, game=replace(part.game, has_twin=counts[names[label]] > 1))
        for label, part in parts.items()
    }


def _resolve_part(given: Settings, digests: dict[str, str], out: Path | str, label: str, trains: bool) -> Experiment:
    name = given.env.name  # Paths and ids keep their letter case.
    given = given.changed(env={"name": name.lower() if name.isidentifier() else name})
    settings, game = _resolve_game(given, Path(out, "prepared", "data").absolute(), label, trains)
    spec = AgentSpec.from_settings(settings, _load_templates(settings, game.environment))
    chat_spec = spec
    if spec.style != "reasoning":
        chat_spec = replace(
            spec, templates=_load_templates(Settings().changed(rollout={"style": "reasoning"}), game.environment)
        )
    members, credit_function = _load_members(settings, game.environment), None

    digests |= {"env.name": game.digest} | {
        f"prompts.{phase}": template.digest for phase, template in spec.templates.items()
    }
    if any(game.has_chat_model(settings.population.pool(split)) for split in ("train", "validation", "heldout")):
        digests["chat prompt"] = chat_spec.templates["play"].digest
    if own := [traits["prompts"] for traits in members if "prompts" in traits]:
        digests["learners.members"] = digest_of([{key: digest_template(texts[key]) for key in texts} for texts in own])
    if settings.credit.function:
        with blaming("credit.function"):
            credit_function, digests["credit.function"] = load_plugin(settings.credit.function)
            if not callable(credit_function):
                raise InputError(f"{settings.credit.function} is not a function.")
    experiment = Experiment(settings, game, spec, chat_spec, members, credit_function, digests, work_folder(out))
    pools = given.population
    experiment = _check_heldout(experiment, pools.heldout is not None or not trains, pools.validation is not None)
    return _load_demonstrations(_load_teacher(experiment)) if trains else experiment


def twins_of(experiment: Experiment, met: Sequence[tuple[str, AnyOpponent]]) -> dict[str, str]:
    """The held-out opponents that overlap any of those `met`, and for each, which it was."""
    return Overlap(experiment.game, experiment.settings.evaluation_episodes).twins(experiment.pool("heldout"), met)


def without_met(experiment: Experiment, met: Sequence[tuple[str, AnyOpponent]]) -> tuple[Experiment, dict[str, str]]:
    """The experiment without those held-out opponents, and their twins."""
    if not (twins := twins_of(experiment, met)):
        return experiment, twins
    unseen = [entry.model_dump() for entry in experiment.pool("heldout") if entry.name not in twins]
    return replace(experiment, settings=experiment.settings.changed(population={"heldout": unseen})), twins


def require_teachable(experiment: Experiment, opponent: str) -> None:
    """Refuse a trial against a held-out opponent, whatever it is called. One that the game does not know passes."""
    game = experiment.game
    name = respell(opponent, known := [*game.opponents, *opponent_kinds(game.environment)])
    if name in known and name not in ("chat", "switching"):
        for twin in twins_of(experiment, [(name, game.opponent(name, "opponent"))]):
            alias = f" as '{twin}'" * (twin != name)
            raise InputError(f"'{opponent}' is held out{alias}, so no trial against it may be taught.")


def _resolve_model(settings: Settings) -> Settings:
    """Fill in the defaults that depend on whether the model is built from scratch."""
    model, train = settings.model, settings.train
    sizes, is_scratch = model.model_dump(include={*SCRATCH_SIZES}, exclude_none=True), model.name == SCRATCH
    if sizes and not is_scratch:
        raise InputError(f"model.{next(iter(sizes))}: only model.name '{SCRATCH}' takes this key, not {model.name}.")
    if is_scratch and train.init_adapter and not train.resume_from:
        raise InputError(f"train.init_adapter: each run builds its own {SCRATCH} model. Use train.resume_from.")
    method = ("full" if is_scratch else "lora") if train.method == "auto" else train.method
    return settings.changed(model=SCRATCH_SIZES | sizes if is_scratch else {}, train={"method": method})


def _resolve_game(settings: Settings, data_root: Path, label: str, trains: bool) -> tuple[Settings, Game]:
    """Load the game and its opponents, and fill in the defaults that they supply."""
    with blaming("env.name"):
        environment, digest = load_environment(settings.env.name)
    options = parse(environment.Options, settings.env.options, "env.options")
    train, validation, heldout, guests = load_pools(environment, settings, trains)
    opponents = {entry.name: opponent for entry, opponent in train + validation + heldout + guests}
    seats = sorted(set(settings.trial.seats or environment.agent_seats or range(environment.seats)))
    if seats[-1] >= environment.seats:
        raise InputError(f"trial.seats: this game has no seat {seats[-1]}. Seats count from 0.")
    if trains:
        check_combinations(settings, seats)
    if settings.trial.stop_on_success and not environment(options).has_success:
        raise InputError(f"trial.stop_on_success: {settings.env.name} does not say what a success is.")
    redeal = environment.redeal if settings.trial.redeal is None else settings.trial.redeal
    names, league = [*opponents, *opponent_kinds(environment)], settings.league
    settings = settings.changed(
        env={
            "options": options.model_dump(mode="json"),
            "max_turns": settings.env.max_turns or environment(options).max_turns,
            "reward_scale": settings.env.reward_scale or environment.reward_scale,
            "reward_range": settings.env.reward_range or environment.reward_range,
        },
        trial={"seats": seats, "redeal": redeal},
        population={"train": spell_out(train), "heldout": spell_out(heldout), "guests": spell_out(guests)}
        | ({"validation": spell_out(validation)} if validation else {}),
        rollout={"engine": resolve_engine(settings), "max_reply_tokens": settings.rollout.reply_limit},
        credit={"length_limit": settings.credit.length_limit or settings.rollout.reply_limit},
        league={
            "anchor": respell(league.anchor, names),
            "players": league.players and [respell(name, names) for name in league.players],
        },
    )
    game = Game(settings.env, environment, options, digest, opponents, seats, redeal, data_root, label)
    if not label or (trains and environment.seats == 2):
        game.opponent(settings.league.anchor, "league.anchor")
        for name in settings.league.players or ():
            game.opponent(name, "league.players")
    return settings, game


def _load_teacher(experiment: Experiment) -> Experiment:
    game, name = experiment.game, experiment.settings.warmup.teacher
    if not name:
        return experiment
    name = respell(name, known := [*game.opponents, *opponent_kinds(game.environment)])
    if name.lower() == BEST_RESPONSE and name not in known:
        if not game.endings:
            raise InputError(f"warmup.teacher: {game.config.name} is too large for an exact {BEST_RESPONSE}.")
        return replace(experiment, teacher=BestResponse(game.endings))
    teacher = game.opponent(name, "warmup.teacher")
    for twin in twins_of(experiment, [(name, teacher)]):
        raise InputError(
            f"warmup.teacher: it plays as '{twin}', which is held out. Take that out of population.heldout."
        )
    prompt = {
        "teacher's prompt": digest_of([*(template.digest for template in experiment.chat_spec.templates.values())])
    }
    digests = {**experiment.digests, **(prompt if isinstance(teacher, ChatConfig) else {})}
    return replace(
        experiment, settings=experiment.settings.changed(warmup={"teacher": name}), digests=digests, teacher=teacher
    )


def _load_demonstrations(experiment: Experiment) -> Experiment:
    if not (name := experiment.settings.warmup.demonstrations):
        return experiment
    with blaming("warmup.demonstrations"):
        if not (shown := read_demonstrations(Path(name), experiment.game)):
            raise InputError(f"{name} is empty.")
        for opponent, number in {own.opponent: number for number, own in reversed(shown.items())}.items():
            with blaming(f"{name}, line {number}: opponent"):
                require_teachable(experiment, opponent or "")
    digest = digest_of([demonstration.model_dump(mode="json") for demonstration in shown.values()])
    return replace(experiment, demonstrations=shown, digests={**experiment.digests, "warmup.demonstrations": digest})


def _load_templates(settings: Settings, environment: type[Environment]) -> dict[str, Template]:
    templates = {}
    for phase, path in settings.prompts:
        with blaming(f"prompts.{phase}"):
            templates[phase] = load_template(path, f"{settings.rollout.style}_{phase}", environment)
    return templates


def _load_members(settings: Settings, environment: type[Environment]) -> list[Traits]:
    members, loaded = settings.learners.members, []
    varied = [name for name in TUNED if any(getattr(member, name) is not None for member in members)]
    usual = {name: getattr(getattr(settings, TUNED[name]), name) for name in varied}
    for index, member in enumerate(members):
        loaded.append(traits := usual | member.model_dump(include={*TUNED}, exclude_none=True))
        for phase, path in member.prompts.model_dump(exclude_none=True).items():
            with blaming(f"learners.members[{index}].prompts.{phase}"):
                traits.setdefault("prompts", {})[phase] = load_template(path, "", environment).source
    return loaded


def _check_heldout(experiment: Experiment, is_listed: bool, lists_validation: bool) -> Experiment:
    """Refuse held-out opponents that the weights meet or have met. The game's own list just leaves them out."""
    settings, game = experiment.settings, experiment.game
    starts = (settings.model.name, settings.train.resume_from or settings.train.init_adapter)
    earlier = [opponent for start in starts if start for opponent in Checkpoint(Path(start)).opponents_met()]
    train, validation = (
        [(entry.name, game.opponents[entry.name]) for entry in experiment.pool(split)]
        for split in ("train", "validation")
    )
    for met, complaint in (
        (train, "is also in the training pool"),
        (rebuild_met(game, earlier), "was trained on by the weights that this run starts from"),
    ):
        experiment, twins = without_met(experiment, met)
        if is_listed and twins:
            name, twin = next(iter(twins.items()))
            raise InputError(f"population.heldout: '{name}' {complaint}, as '{twin}'.")
    experiment, twins = without_met(experiment, validation)
    if twins and (is_listed or lists_validation):
        name, twin = next(iter(twins.items()))
        raise InputError(
            f"population.validation: '{twin}' is also held out, as '{name}'. "
            "A checkpoint that is chosen on an opponent has in effect met it."
        )
    return experiment
