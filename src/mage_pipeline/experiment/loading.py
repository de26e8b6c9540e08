"""Reading a params file and all that it names, so that later edits to those files cannot reach a run."""

import os
from dataclasses import replace
from pathlib import Path

from mage_pipeline.config import Settings
from mage_pipeline.config.combinations import check_batches, check_combinations, resolve_engine
from mage_pipeline.config.games import blaming_game, check_games, split_games
from mage_pipeline.config.params import Overrides, read_params
from mage_pipeline.config.plugins import load_plugin
from mage_pipeline.config.recipe import with_recipe
from mage_pipeline.config.sections import BUILT_IN_MODELS, SCRATCH, SCRATCH_SIZES, AgentConfig, ChatConfig
from mage_pipeline.config.validation import parse, respell
from mage_pipeline.envs import Environment
from mage_pipeline.envs.endings import BEST_RESPONSE, BestResponse
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.pools import load_pools, spell_out
from mage_pipeline.envs.registry import load_environment, opponent_kinds
from mage_pipeline.errors import InputError, blaming
from mage_pipeline.experiment import Experiment, GameSetup
from mage_pipeline.experiment.heldout import check_heldout, compare_games, require_teachable, twins_of
from mage_pipeline.experiment.start import check_start, resolve_start
from mage_pipeline.extensions.demonstrations import read_demonstrations
from mage_pipeline.extensions.populations import load_members
from mage_pipeline.prompts import Template, digest_template, load_template
from mage_pipeline.prompts.spec import AgentSpec
from mage_pipeline.storage.files import digest_of, digest_path


def work_folder(out: Path | str) -> Path:
    return Path(os.environ.get("MAGE_WORK_DIR") or Path(out, ".work")).absolute()


def load_experiment(params: Path | str, out: Path | str = "outputs", overrides: Overrides = None) -> Experiment:
    return resolve(read_params(Path(params), overrides), out)


def resolve(given: Settings, out: Path | str = "outputs") -> Experiment:
    check_games(given)
    stated_lora = given.lora
    given = with_recipe(given).changed(model={"name": respell(given.model.name, BUILT_IN_MODELS)})
    given, digests = resolve_start(_resolve_model(given))
    if given.bank.kind == "amem" and Path(given.bank.embedder).is_dir():
        digests["bank.embedder"] = digest_path(Path(given.bank.embedder))
    games = []
    for label, settings in split_games(given).items():
        with blaming_game(label):
            games.append(_set_up(settings, out, label, trains=not (label and given.games[label].heldout)))
    check_batches(given, sum(len(setup.pool(split)) for setup in games for split in ("train", "heldout")))
    members, functions = load_members(given, games[0].game.environment), {}
    if prompts := [member["prompts"] for member in members if "prompts" in member]:
        digests["learners.members"] = digest_of([{key: digest_template(own[key]) for key in own} for own in prompts])
    for key, name in {"credit.function": given.credit.function, "train.loss_term": given.train.loss_term}.items():
        if name:
            with blaming(key):
                functions[key], digests[key] = load_plugin(name)
                if not callable(functions[key]):
                    raise InputError(f"{name} is not a function.")
    experiment = Experiment(given, compare_games(games) if given.games else games, members, functions, digests)
    check_start(given, stated_lora, experiment.beginning())
    return experiment


def _set_up(given: Settings, out: Path | str, label: str, trains: bool) -> GameSetup:
    name = given.env.name  # Paths and ids keep their letter case.
    given = given.changed(env={"name": name.lower() if name.isidentifier() else name})
    settings, game = _resolve_game(given, Path(out, "prepared", "data").absolute(), label, trains)
    chat_spec = spec = AgentSpec.from_settings(settings, _load_templates(settings, game.environment))
    if spec.style != "reasoning":
        templates = _load_templates(Settings().changed(rollout={"style": "reasoning"}), game.environment)
        chat_spec = replace(spec, style="reasoning", templates=templates)
    if spec.note_form == "words":  # A chat model has a language already.
        chat_spec = replace(chat_spec, note_form=False, max_memories=None)
    digests = {"env.name": game.digest} | {f"prompts.{phase}": own.digest for phase, own in spec.templates.items()}
    if spec.note_form:
        try:  # The order of the fields matters, and a digest of the settings would not see it.
            digests["rollout.note_form"] = digest_of([*spec.fields.items()])
        except ValueError as error:
            raise InputError(f"env.name: its note_fields: {error}") from None
    if any(game.has_chat_model(settings.population.pool(split)) for split in ("train", "validation", "heldout")):
        digests["chat prompt"] = chat_spec.templates["play"].digest
    setup, pools = GameSetup(settings, game, spec, chat_spec, digests, work_folder(out)), given.population
    setup = check_heldout(setup, pools.heldout is not None or not trains, pools.validation is not None)
    return _load_demonstrations(_load_teacher(setup)) if trains else setup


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


def _load_teacher(setup: GameSetup) -> GameSetup:
    game, name = setup.game, setup.settings.warmup.teacher
    if not name:
        return setup
    name = respell(name, known := [*game.opponents, *opponent_kinds(game.environment)])
    if name.lower() == BEST_RESPONSE and name not in known:
        if not game.endings:
            raise InputError(f"warmup.teacher: {game.config.name} is too large for an exact {BEST_RESPONSE}.")
        return replace(setup, teacher=BestResponse(game.endings))
    teacher = game.opponent(name, "warmup.teacher")
    if isinstance(teacher, AgentConfig):
        raise InputError("warmup.teacher: an agent cannot teach. To begin from it, use train.resume_from.")
    if twin := next(iter(twins_of(setup, [(name, teacher)])), None):
        raise InputError(
            f"warmup.teacher: it plays as '{twin}', which is held out. Take that out of population.heldout."
        )
    prompt = {"teacher's prompt": digest_of([*(template.digest for template in setup.chat_spec.templates.values())])}
    digests = {**setup.digests, **(prompt if isinstance(teacher, ChatConfig) else {})}
    return replace(setup, settings=setup.settings.changed(warmup={"teacher": name}), digests=digests, teacher=teacher)


def _load_demonstrations(setup: GameSetup) -> GameSetup:
    if not (name := setup.settings.warmup.demonstrations):
        return setup
    with blaming("warmup.demonstrations"):
        if not (shown := read_demonstrations(Path(name), setup.game)):
            raise InputError(f"{name} is empty.")
        for opponent, number in {own.opponent: number for number, own in reversed(shown.items())}.items():
            with blaming(f"{name}, line {number}: opponent"):
                require_teachable(setup, opponent or "")
    digest = digest_of([demonstration.model_dump(mode="json") for demonstration in shown.values()])
    return replace(setup, demonstrations=shown, digests={**setup.digests, "warmup.demonstrations": digest})


def _load_templates(settings: Settings, environment: type[Environment]) -> dict[str, Template]:
    templates = {}
    for phase, path in settings.prompts:
        with blaming(f"prompts.{phase}"):
            templates[phase] = load_template(path, f"{settings.rollout.style}_{phase}", environment)
    return templates
