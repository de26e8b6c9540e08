"""Commands that evaluate an agent, and show and compare results."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from mage_pipeline.cli.options import PARAMS, AsJson, Episodes, OtherGame, Params, load_with, only_game
from mage_pipeline.errors import InputError, exit_on_error
from mage_pipeline.experiment.heldout import unseen_by
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.storage.checkpoint import Weights
from mage_pipeline.storage.files import FORMAT


def evaluate(
    agent: Annotated[str, typer.Option(help="base, random, a checkpoint, or an opponent's or guest's name.")],
    params: Params = PARAMS,
    trials: Annotated[int | None, typer.Option(help="Per opponent, in place of evaluate.trials.")] = None,
    episodes: Episodes = None,
    controls: Annotated[bool, typer.Option("--controls", help="Also play its controls, on the same trials.")] = False,
    out: Annotated[Path | None, typer.Option(help="A folder for the results and a report, to `compare`.")] = None,
    as_json: AsJson = False,
) -> None:
    """Play an agent against the training and held-out opponents, and report its reward by episode."""
    with exit_on_error(), redirect_stdout(sys.stderr):
        experiment = load_with(params, trials=trials, episodes=episodes)
        from mage_pipeline.evaluation.bounds import Yardsticks
        from mage_pipeline.evaluation.evaluate import evaluate_games, find_player
        from mage_pipeline.report.findings import Findings
        from mage_pipeline.report.text import print_findings

        player = find_player(experiment, agent, "--agent")
        experiment = unseen_by(player.checkpoint if isinstance(player, Weights) else None, experiment)
        if out:
            from mage_pipeline.pipeline.evaluation_run import require_untrained, save_evaluation
            from mage_pipeline.pipeline.workspace import Workspace
            from mage_pipeline.report.page import require_own_page, write_report

            require_untrained(workspace := Workspace(out))
            require_own_page(out / "report.html")
        evaluated, games = evaluate_games(experiment, player, controls), []
        for setup in experiment.games:
            summary, others, _ = evaluated[setup.label]
            known = Yardsticks(setup).where_known() if out or not as_json else {}
            games.append(Findings(setup.settings, summary, others, known, Path(agent).name, setup.label))
        if out:
            save_evaluation(workspace, experiment, games, [played for *_, played in evaluated.values()])
            write_report(out / "report.html", evaluation=workspace.evaluation)
    if as_json:
        records = {own.game: {**own.summary, **({"controls": own.controls} if controls else {})} for own in games}
        print(json.dumps(records.get("") or {"format": FORMAT, "games": records}, indent=2))
        return
    for findings in games:
        print_findings(findings)
    if out:
        print(f"  Report  {out / 'report.html'}")


def bounds(
    params: Params = PARAMS,
    heldout: Annotated[bool, typer.Option("--heldout", help="For the held-out pool, not the training one.")] = False,
    env: OtherGame = None,
    episodes: Episodes = None,
    as_json: AsJson = False,
) -> None:
    """Compute what uniform play, the best play without memory, and the best possible play would earn."""
    with exit_on_error(), redirect_stdout(sys.stderr):
        setup = only_game(load_with(params, env, episodes=episodes))
        from mage_pipeline.evaluation.bounds import Yardsticks
        from mage_pipeline.report.text import print_bounds

        found = Yardsticks(setup).of_split("heldout" if heldout or not setup.pool("train") else "train")
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        print_bounds(found)


def report(
    params: Params = PARAMS,
    out: Annotated[Path, typer.Option(help="The run's output folder.")] = Path("outputs"),
    to: Annotated[Path | None, typer.Option(help="The file to write. By default, report.html in that folder.")] = None,
    trials: Annotated[int, typer.Option(min=0, help="How many to show from each source.")] = 32,
    opponent: Annotated[str | None, typer.Option(help="Show only the trials against this opponent.")] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Show every step of long trials.")] = False,
) -> None:
    """Write one HTML file with a run's learning, evaluation and trials, and the league's table."""
    with exit_on_error():
        from mage_pipeline.league.entrants import league_games
        from mage_pipeline.league.ledger import Ledger
        from mage_pipeline.pipeline.workspace import Workspace
        from mage_pipeline.report.page import write_report
        from mage_pipeline.report.trials import Selection

        train, evaluation = (folder if folder.is_dir() else None for folder in (out / "train", out / "evaluation"))
        games = league_games(load_experiment(params)) if params.exists() or params != PARAMS else []
        tables = [*filter(None, (Ledger(setup).read_table() for setup in games))]
        if train and evaluation:
            Workspace(out).check_evaluated()
        if not (train or evaluation or tables):
            raise InputError(f"there is nothing to report: {out} holds no run, and there is no league.")
        write_report(to := to or out / "report.html", train, evaluation, tables, Selection(trials, opponent, whole))
    print(to)


def compare(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Output folders, DVC experiments or git revisions.")
    ],
    as_json: AsJson = False,
) -> None:
    """Put evaluated runs side by side, pooling those that differ only in their seed."""
    with exit_on_error():
        from mage_pipeline.pipeline import comparison
        from mage_pipeline.report.text import print_sheet

        groups = comparison.compare(runs, Path("outputs"))
    if as_json:
        print(json.dumps({"groups": groups}, indent=2))
    else:
        for sheet in comparison.comparison_sheets(groups):
            print_sheet(sheet)
