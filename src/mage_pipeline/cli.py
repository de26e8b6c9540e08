"""The `mage-pipeline` command."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from mage_pipeline.errors import exit_on_error
from mage_pipeline.experiment import load_experiment, resolve
from mage_pipeline.models.source import check_model_name
from mage_pipeline.params import read_params, to_yaml

app = typer.Typer(
    help="The tools around the MAGE pipeline.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Params = Annotated[Path, typer.Option(help="The params file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def check(
    file: Annotated[Path, typer.Argument(help="The params file.")] = Path("params.yaml"), as_json: AsJson = False
) -> None:
    """Validate a params file, and print its settings with every default filled in."""
    with exit_on_error(), redirect_stdout(sys.stderr):  # What a plug-in prints must not spoil the output.
        settings = load_experiment(file).settings
        check_model_name(settings.model.name)
    resolved = settings.model_dump(mode="json")
    print(json.dumps(resolved, indent=2) if as_json else to_yaml(resolved).rstrip())


@app.command("eval")
def evaluate(
    agent: Annotated[str, typer.Option(help="base, random, a checkpoint folder, or an opponent's or guest's name.")],
    params: Params = Path("params.yaml"),
    trials: Annotated[int | None, typer.Option(help="Per opponent, in place of evaluate.trials.")] = None,
    as_json: AsJson = False,
) -> None:
    """Play an agent against the training and held-out opponents, and report its reward by episode."""
    with exit_on_error(), redirect_stdout(sys.stderr):
        settings = read_params(params)
        experiment = resolve(settings if trials is None else settings.changed(evaluate={"trials": trials}))
        # Imported late, to keep `check` and `--help` quick.
        from mage_pipeline.evaluation.agents import evaluate_agent
        from mage_pipeline.evaluation.results import as_summary
        from mage_pipeline.report.text import print_results

        summary = as_summary(evaluate_agent(experiment, agent))
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_results({Path(agent).name: summary["results"]}, experiment.set_apart)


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
