"""A run of several games. Each game's share of the settings reads like those of a run of that game alone."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mage_pipeline.config.sections import EnvConfig, GameConfig, Settings, TrialConfig
from mage_pipeline.config.validation import parse
from mage_pipeline.errors import InputError

MOST_GAMES = 100
_ENV_KEYS, _TRIAL_KEYS = (GameConfig.model_fields.keys() & section.model_fields for section in (EnvConfig, TrialConfig))


def check_games(settings: Settings) -> None:
    if not (games := settings.games):
        return
    if key := min(settings.env.model_fields_set - EnvConfig.run_wide, default=None):
        raise InputError(f"env.{key}: with `games`, each game has its own {key}. Move it there.")
    if settings.population.model_fields_set:
        raise InputError("population: with `games`, each game has its own. Move it there.")
    if settings.warmup.demonstrations:
        raise InputError("warmup.demonstrations: they are of one game. Imitate them first, and use train.resume_from.")
    if len(games) > MOST_GAMES:
        raise InputError(f"games: {len(games)} are over the limit of {MOST_GAMES}.")
    taken = {"all"}
    for label, game in games.items():  # A label names folders and metrics.
        if not re.fullmatch(r"[\w-]{1,40}", label, re.ASCII) or label.lower() in taken:
            raise InputError(
                f"games: '{label}' cannot be a label. Use letters, digits, - and _, and give the game as its name."
            )
        taken.add(label.lower())
        if game.heldout and (game.population.train or game.population.validation):
            raise InputError(f"games.{label}.population: a held-out game lists its opponents under `heldout`.")
    if all(game.heldout for game in games.values()):
        raise InputError("games: all are held out, so there is none to train on.")


def split_games(settings: Settings) -> dict[str, Settings]:
    """The settings of each game by its label, with the training games first. A run's only `env` has the label ""."""
    shared, parts = settings.model_dump(exclude={"games"}) if settings.games else {}, {}
    for label, game in sorted(settings.games.items(), key=lambda pair: pair[1].heldout):
        own = {
            "env": shared["env"] | game.model_dump(include=_ENV_KEYS) | {"name": game.name or label},
            "trial": shared["trial"] | game.model_dump(include=_TRIAL_KEYS, exclude_none=True),
            "population": game.population,
        }
        parts[label] = parse(Settings, shared | own)
    return parts or {"": settings}


def join_games(whole: Settings, parts: Mapping[str, Settings]) -> Settings:
    """The reverse of `split_games`, for `parts` that have changed. A game that they lack is left out."""
    games = {
        label: whole.games[label].model_dump()
        | part.env.model_dump(include=_ENV_KEYS)
        | part.trial.model_dump(include=_TRIAL_KEYS)
        | {"population": part.population}
        for label, part in parts.items()
    }
    shared = next(iter(parts.values())).model_dump(exclude={"population"}) | whole.model_dump(include={"env", "trial"})
    return parse(Settings, shared | {"games": games})


def prefix(label: str) -> str:
    """In training, the opponents of several games go by this and their name, so that no two share a name."""
    return f"{label}/" if label else ""


@contextmanager
def blaming_game(label: str) -> Iterator[None]:
    """Have an error name the key under `games`, where the user wrote it."""
    try:
        yield
    except InputError as error:
        if not label:
            raise
        key = re.sub(r"^env\.|^trial\.(?=seats)|^(?=population)", ".", str(error))
        raise InputError(f"games.{label}{key if key != str(error) else f': {key}'}") from None
