"""Commands that train and evaluate agents of their own. They run the flows, so each resumes where it stopped."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from mage_pipeline.cli.options import PARAMS, Episodes, OtherGame, Params, load_with, only_game
from mage_pipeline.cli.results import compare
from mage_pipeline.config.params import flatten, read_params, read_yaml, to_yaml, with_overrides
from mage_pipeline.config.sections import ALL, SCRATCH
from mage_pipeline.errors import InputError, blaming, exit_on_error
from mage_pipeline.experiment import GameSetup
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.pipeline.matrix import Cell, vary
from mage_pipeline.storage.files import write_text

_BASE = "base"


def study(
    variants: Annotated[
        Path | None, typer.Argument(help="A YAML file that gives each variant's name the keys that it changes.")
    ] = None,
    params: Params = PARAMS,
    seeds: Annotated[int, typer.Option(min=1, max=100, help="How many, counted from the file's own.")] = 3,
    out: Annotated[Path, typer.Option(help="It gets an output folder for each run.")] = Path("outputs/study"),
) -> None:
    """Train and evaluate a params file and its variants over several seeds, and compare them."""
    with exit_on_error():
        from mage_pipeline.pipeline.tracking import create_local_store, local_store

        first, runs, known = read_params(params).seed, dict[str, Cell](), list[Any]()
        for name, changes in ({_BASE: dict[str, Any]()} | (_read_variants(variants) if variants else {})).items():
            with blaming(f"the variant {name}"):  # A mistake in the last should not wait for the others.
                own = {f"{name}-{n}": vary(params, {}, changes | {"seed": n}) for n in range(first, first + seeds)}
                if (resolved := [resolve(stage).settings.model_dump() for stage in own[f"{name}-{first}"]]) in known:
                    raise InputError("it has the settings of an earlier one.")
            runs, known = runs | own, [*known, resolved]
        create_local_store(project := Path("outputs").absolute())  # All the runs stand side by side in its MLflow.
        os.environ.setdefault("MLFLOW_TRACKING_URI", local_store(project))
        for number, (name, cell) in enumerate(runs.items(), 1):
            print(f"Run {number} of {len(runs)}: {name}", flush=True)
            _train_and_evaluate(cell, out / name)
    compare([str(out / name) for name in runs])


def exploit(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint folder, or a name in MLflow's registry.")],
    params: Params = PARAMS,
    env: OtherGame = None,
    episodes: Episodes = None,
    model: Annotated[str, typer.Option(help="The exploiter's model.name.")] = SCRATCH,
    horizon: Annotated[int | None, typer.Option(min=1, help="Its train.horizon. By default, the recipe's.")] = None,
    out: Annotated[Path, typer.Option(help="Its output folder.")] = Path("outputs/exploiter"),
) -> None:
    """Train a fresh agent against a frozen checkpoint, and report what it wins."""
    with exit_on_error():
        from mage_pipeline.pipeline.workspace import Workspace

        setup = only_game(experiment := load_with(params, env, episodes=episodes))
        Workspace(out).protect_inputs(experiment)  # The last exploiter may be in the file's pool by now.
        changes = {"model.name": model} | ({"train.horizon": horizon} if horizon else {})
        settings = with_overrides(_against(setup, checkpoint), changes)
        _train_and_evaluate(Cell(settings, settings), out)
        _print_winnings(out)


def _read_variants(path: Path) -> dict[str, dict[str, Any]]:
    variants = read_yaml(path)
    if not isinstance(variants, dict) or not all(isinstance(changes, dict) for changes in variants.values()):
        raise InputError(f"{path}: each line should be a name and its changes, as in `lamer: {{credit.reward: ...}}`.")
    if _BASE in variants:
        raise InputError(f"{path}: `{_BASE}` is the name of the params file itself. Choose another.")
    for name in variants:
        if not re.fullmatch(r"\w[\w.-]{0,39}", str(name)):
            raise InputError(f"{path}: {name!r:.80} cannot name a folder. Use up to 40 letters, digits, - and _.")
    return {str(name): dict(flatten(changes, keep_empty=True)) for name, changes in variants.items()}


def _against(setup: GameSetup, checkpoint: str) -> dict[str, Any]:
    """The params of an exploiter. It shares only the game with its target, and learns by the default recipe."""
    settings, game = setup.settings, setup.game
    if game.environment.seats == 1:
        raise InputError(f"{settings.env.name} is a game for one, so there is nobody to exploit.")
    target = {"checkpoint": checkpoint, "temperature": settings.evaluate.temperature}
    seats = [1 - seat for seat in game.seats]
    return {
        "seed": settings.seed,
        "env": settings.env.model_dump(mode="json"),
        "trial": {"episodes": settings.evaluation_episodes, "redeal": game.redeal, "seats": seats},
        "population": {"train": [{"name": "target", "kind": "agent", "options": target}], "heldout": []},
        "evaluate": {"trials": max(settings.evaluate.trials, 1024)},
        "league": {"publish_every": 0},
    }


def _train_and_evaluate(cell: Cell, out: Path) -> None:
    from mage_pipeline.pipeline.workspace import Workspace

    workspace = Workspace(out)
    workspace.protect_inputs(resolve(cell.train, out))
    for stage, settings in cell._asdict().items():
        params = workspace.resolved(f"{stage}.yaml")
        write_text(params, to_yaml(settings.model_dump(mode="json", exclude_unset=True)))
        flow = f"flows.{stage}" if Path("flows", f"{stage}.py").is_file() else f"mage_pipeline.flows.{stage}"
        if status := subprocess.run([sys.executable, "-m", flow, "--params", params, "--out", out]).returncode:
            raise typer.Exit(status if status > 0 else 1)


def _print_winnings(out: Path) -> None:
    from mage_pipeline.evaluation.results import Outcomes
    from mage_pipeline.report.findings import read_findings
    from mage_pipeline.report.text import print_sheet
    from mage_pipeline.report.wording import Sheet, with_margin
    from mage_pipeline.tables import EPISODES

    [findings] = read_findings(out / "evaluation")
    played = EPISODES.load(out / "evaluation" / "trials")
    theirs = [replace(row, reward=row.other_reward or 0.0, other_reward=row.reward) for row in played]
    rows = []
    for label, episodes in (("the exploiter wins", played), ("its target gets", theirs)):
        results = [row for row in Outcomes(findings.settings, episodes).summary()["results"] if row["opponent"] == ALL]
        rows.append([label, *(with_margin(results[episode], "reward") for episode in findings.episodes)])
    notes = ["This is a lower bound: a better exploiter may win more.", f"It is in {out / 'train' / 'checkpoint'}."]
    print_sheet(Sheet(["", *(f"episode {episode + 1}" for episode in findings.episodes)], rows, notes))
