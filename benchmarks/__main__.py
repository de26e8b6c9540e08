"""The command that runs the benchmarks."""

import json
from typing import Annotated, Any

import typer

from benchmarks import (
    bare_loop,
    environments,
    layout,
    long_trials,
    matmul,
    overhead,
    peer,
    scaling,
    start,
    streaming,
)
from benchmarks.timing import describe_machine
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.errors import InputError, exit_on_error, suggest
from mage_pipeline.log import say

PARTS = {
    "bare_loop": bare_loop,
    "long_trials": long_trials,
    "streaming": streaming,
    "start": start,
    "layout": layout,
    "trl": peer,
    "matmul": matmul,
    "scaling": scaling,
    "overhead": overhead,
    "environments": environments,
}


def main(
    only: Annotated[list[str] | None, typer.Option(help=f"Any of: {', '.join(PARTS)}.")] = None,
    model: Annotated[str, typer.Option(help="The model, named as in model.name.")] = ModelConfig().name,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure the pipeline against its peers and against the machine."""
    figures: dict[str, Any] = {"model": model, "machine": describe_machine()}
    with exit_on_error():
        for name in sorted({*(only or ())} - {*PARTS}):
            raise InputError(f"--only: there is no part '{name}'. {suggest(name, PARTS)}")
        for name in only or PARTS:
            say(f"Measuring {name}.")
            measured = PARTS[name].measure(ModelConfig(name=model))
            say(json.dumps(measured))
            figures |= measured
    print(
        json.dumps(figures, indent=2) if as_json else "\n".join(f"{name:32} {value}" for name, value in figures.items())
    )


if __name__ == "__main__":
    typer.run(main)
