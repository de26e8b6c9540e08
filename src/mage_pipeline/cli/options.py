"""The options that several commands share."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from mage_pipeline.config.params import read_params, with_overrides
from mage_pipeline.errors import InputError
from mage_pipeline.experiment import Experiment, GameSetup
from mage_pipeline.experiment.loading import load_experiment, resolve

PARAMS = Path("params.yaml")
Params = Annotated[Path, typer.Option(help="The params file.")]
Episodes = Annotated[int | None, typer.Option(help="Episodes in a trial, in place of evaluate.episodes.")]
OtherGame = Annotated[str | None, typer.Option(help="A label under `games`, or another game than the params file's.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def load_with(params: Path, game: str | None = None, **evaluate: int | None) -> Experiment:
    """The experiment, with the `evaluate` keys that are given.

    `game` chooses one of the file's by its label. Any other game brings its own pools, and needs no file.
    """
    overrides: dict[str, Any] = {f"evaluate.{key}": value for key, value in evaluate.items() if value is not None}
    if game and params.exists() and game in read_params(params, {"env": None, "population": None}).games:
        experiment = load_experiment(params, overrides=overrides)
        return replace(experiment, games=[experiment.setup(game)])
    if game:
        overrides |= {"env": {"name": game}}
        overrides |= dict.fromkeys(("games", "population", "league", "trial.seats", "trial.redeal"))
    if game and params == PARAMS and not params.exists():
        return resolve(with_overrides({}, overrides))
    return load_experiment(params, overrides=overrides)


def only_game(experiment: Experiment) -> GameSetup:
    if len(experiment.games) > 1:
        labels = ", ".join(setup.label for setup in experiment.games)
        raise InputError(f"--env: choose one of the file's games: {labels:.300}.")
    return experiment.games[0]
