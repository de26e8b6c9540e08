"""The `mage-pipeline` command."""

import json
import shlex
import sys
import textwrap
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from mage_pipeline.errors import InputError, exit_on_error
from mage_pipeline.experiment import Experiment, load_experiment, resolve
from mage_pipeline.models.source import check_model_name
from mage_pipeline.params import to_yaml, with_overrides
from mage_pipeline.process import take_over
from mage_pipeline.scaffold import create_project

app = typer.Typer(
    help="The tools around the MAGE pipeline.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Params = Annotated[Path, typer.Option(help="The params file.")]
Episodes = Annotated[int | None, typer.Option(help="In a trial, in place of evaluate.episodes.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.callback()
def _start() -> None:
    take_over()


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if need be.")],
    preset: Annotated[str | None, typer.Option(help="For its params.yaml, such as tiny-rps.")] = None,
) -> None:
    """Make a project that is ready for `dvc repro`."""
    with exit_on_error():
        create_project(folder, preset)
    print(f"Ready. With this package's environment active:\n  cd {shlex.quote(str(folder))}\n  dvc repro")


@app.command()
def check(
    file: Annotated[Path, typer.Argument(help="The params file.")] = Path("params.yaml"), as_json: AsJson = False
) -> None:
    """Validate a params file, and print its settings with every default filled in."""
    with exit_on_error(), redirect_stdout(sys.stderr):  # What a plug-in prints must not spoil the output.
        experiment = load_experiment(file)
        settings = experiment.settings
        check_model_name(settings.model.name)
        try:
            experiment.game(experiment.game_options).digest_data()
        except InputError as error:  # The file may be meant for another machine.
            print(f"Warning: {error}")
    resolved = settings.model_dump(mode="json")
    print(json.dumps(resolved, indent=2) if as_json else to_yaml(resolved).rstrip())


@app.command("eval")
def evaluate(
    agent: Annotated[str, typer.Option(help="base, random, a checkpoint folder, or an opponent's or guest's name.")],
    params: Params = Path("params.yaml"),
    trials: Annotated[int | None, typer.Option(help="Per opponent, in place of evaluate.trials.")] = None,
    controls: Annotated[bool, typer.Option("--controls", help="Also play its controls, on the same trials.")] = False,
    as_json: AsJson = False,
) -> None:
    """Play an agent against the training and held-out opponents, and report its reward by episode."""
    with exit_on_error(), redirect_stdout(sys.stderr):
        experiment = load_experiment(params, overrides=_given({"evaluate.trials": trials}))
        # Imported late, here and below, to keep `check` and `--help` quick.
        from mage_pipeline.evaluation.agents import as_evaluated, evaluate_agent
        from mage_pipeline.evaluation.bounds import Yardsticks
        from mage_pipeline.report.findings import Findings
        from mage_pipeline.report.text import print_findings

        experiment = as_evaluated(experiment, agent)
        summary = evaluate_agent(experiment, agent, controls)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        known = Yardsticks(experiment).where_known()
        print_findings(Findings(experiment.settings, summary, summary.get("controls", {}), known, Path(agent).name))


@app.command()
def bounds(
    params: Params = Path("params.yaml"),
    heldout: Annotated[bool, typer.Option("--heldout", help="For the held-out pool, not the training one.")] = False,
    episodes: Episodes = None,
    as_json: AsJson = False,
) -> None:
    """Compute what uniform play, the best play without memory, and the best possible play would earn."""
    with exit_on_error(), redirect_stdout(sys.stderr):
        experiment = load_experiment(params, overrides=_given({"evaluate.episodes": episodes}))
        from mage_pipeline.evaluation.bounds import Yardsticks
        from mage_pipeline.report.text import print_bounds

        found = Yardsticks(experiment).of_split("heldout" if heldout else "train")
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        print_bounds(found)


@app.command()
def report(
    params: Annotated[Path, typer.Option(help="The params file, which says where the league is.")] = Path(
        "params.yaml"
    ),
    out: Annotated[Path, typer.Option(help="The run's output folder.")] = Path("outputs"),
    to: Annotated[Path | None, typer.Option(help="The file to write. By default, report.html in that folder.")] = None,
    trials: Annotated[int, typer.Option(min=0, help="How many to show from each source.")] = 32,
) -> None:
    """Write one HTML file with a run's learning, evaluation and trials, and the league's table."""
    with exit_on_error():
        from mage_pipeline.league.ledger import Ledger
        from mage_pipeline.report.page import write_report
        from mage_pipeline.workspace import Workspace

        train, evaluation = (each if each.is_dir() else None for each in (out / "train", out / "evaluation"))
        table = (
            Ledger(load_experiment(params)).read_table() if params.exists() or params != Path("params.yaml") else None
        )
        if train and evaluation:
            Workspace(out).check_evaluated()
        if not (train or evaluation or table):
            raise InputError(f"there is nothing to report: {out} holds no run, and there is no league.")
        write_report(to := to or out / "report.html", train, evaluation, table, trials)
    print(to)


@app.command()
def compare(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Output folders, DVC experiments or git revisions.")
    ],
    as_json: AsJson = False,
) -> None:
    """Put evaluated runs side by side, pooling those that differ only in their seed."""
    with exit_on_error():
        from mage_pipeline import comparison
        from mage_pipeline.report.text import print_sheet

        groups = comparison.compare(runs, Path("outputs"))
    if as_json:
        print(json.dumps({"groups": groups}, indent=2))
    else:
        for sheet in comparison.comparison_sheets(groups):
            print_sheet(sheet)


@app.command()
def play(
    params: Params = Path("params.yaml"),
    against: Annotated[
        str | None, typer.Option(help="As eval's --agent. By default, a secret training opponent.")
    ] = None,
    env: Annotated[str | None, typer.Option(help="Another game than the params file's.")] = None,
    seat: Annotated[int | None, typer.Option(min=0, help="Yours, from 0. By default, the agent's first.")] = None,
    episodes: Episodes = None,
    seed: Annotated[int | None, typer.Option(help="To play the same deals again.")] = None,
) -> None:
    """Play a trial by hand. A model opponent shows you its reflections."""
    with exit_on_error():
        from mage_pipeline.interactive import play_by_hand

        experiment = _load_game(params, env, _given({"evaluate.episodes": episodes}))
        play_by_hand(experiment, against, experiment.seats[0] if seat is None else seat, seed)


@app.command()
def envs(
    name: Annotated[str | None, typer.Argument(help="One game, to see its opponents' options.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the environments, their opponents and their options."""
    with exit_on_error(), redirect_stdout(sys.stderr):
        from mage_pipeline.envs.any_spiel import spiel_names
        from mage_pipeline.envs.listing import as_text, describe_game
        from mage_pipeline.envs.registry import BUILT_IN, installed_games

        games = [describe_game(each) for each in ([name] if name else {**BUILT_IN, **installed_games()})]
    if as_json:
        print(json.dumps({"games": games, "openspiel": spiel_names()}, indent=2, default=str))
    else:
        print(as_text(games, None if name else spiel_names()))


@app.command("check-env")
def check_env(
    name: Annotated[str | None, typer.Argument(help="As env.name. By default, the params file's game.")] = None,
    params: Params = Path("params.yaml"),
    seeds: Annotated[int, typer.Option(min=1, help="Episodes for each check and opponent.")] = 10,
) -> None:
    """Play a game, and check what the pipeline assumes of it."""
    with exit_on_error():
        from mage_pipeline.conformance import check_game

        statuses = []
        for check_name, status, reason in check_game(_load_game(params, name, {}), seeds):
            print(f"{status:8}{check_name}" + (f"\n{textwrap.indent(reason, ' ' * 8)}" if reason else ""))
            statuses.append(status)
    raise typer.Exit(int("FAILED" in statuses))


@app.command()
def export(
    checkpoint: Annotated[Path, typer.Argument(help="Such as outputs/train/checkpoint.")],
    to: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model, and not an adapter.")] = False,
) -> None:
    """Write an adapter, or a merged model, that plain transformers or vLLM loads."""
    with exit_on_error():
        from mage_pipeline.export import export_checkpoint

        export_checkpoint(checkpoint, to, merge)
    print(to)


@app.command()
def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="Of the server, on loopback. 0 takes a free one.")] = 4200,
    api: Annotated[str | None, typer.Option(help="The API URL of a running Prefect server to use instead.")] = None,
) -> None:
    """Start a Prefect server and a worker, and register the deployments of prefect.yaml."""
    with exit_on_error():
        from mage_pipeline.tasks import serving

        serving.serve(port, api)


@app.command("estimate")
def estimate_cost(
    params: Params = Path("params.yaml"),
    groups: Annotated[int | None, typer.Option(min=1, help="Play only so many groups, and scale up.")] = None,
    as_json: AsJson = False,
) -> None:
    """Play and learn from one iteration, keep nothing, and project the run's hours, tokens and memory."""
    with exit_on_error(), redirect_stdout(sys.stderr):
        experiment = load_experiment(params)
        from mage_pipeline.estimate import describe, estimate

        cost = estimate(experiment, groups)
    print(json.dumps(vars(cost), indent=2) if as_json else describe(cost))


def _load_game(params: Path, name: str | None, overrides: dict[str, Any]) -> Experiment:
    """Another game than the params file's comes with its own options, pools and seats, and needs no such file."""
    if name:
        overrides |= {
            "env": {"name": name},
            "population": None,
            "league": None,
            "trial.seats": None,
            "trial.redeal": None,
        }
    if name and params == Path("params.yaml") and not params.exists():
        return resolve(with_overrides({}, overrides))
    return load_experiment(params, overrides=overrides)


def _given(overrides: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in overrides.items() if value is not None}
