"""The command. A part that fails is reported, and the others still run."""

import gc
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Annotated

import torch
import transformers
import typer

from benchmarks.gpu import agreement, learning, speed, vllm_cycle
from benchmarks.gpu.workload import PAPER, TINY, Row, Workload
from benchmarks.timing import describe_machine
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.errors import InputError, exit_on_error
from mage_pipeline.log import say
from mage_pipeline.models.loading import choose_device
from mage_pipeline.storage.files import write_json

PARTS: dict[str, Callable[[Workload], Iterator[Row]]] = {
    "agreement": agreement.check,
    "update": speed.time_update,
    "sampling": speed.time_sampling,
    "learning": learning.check,
    "vllm": vllm_cycle.check,
}


def run_part(name: str, workload: Workload) -> Iterator[Row]:
    say(f"Running {name}.")
    try:
        yield from PARTS[name](workload)
    except Exception as error:
        traceback.print_exc()
        yield Row(name, f"{type(error).__name__}: {' '.join(str(error).split()):.80}", verdict="FAILED")
    gc.collect()
    torch.cuda.empty_cache()


def show(row: Row) -> str:
    value = f"{row.value:,.0f}" if isinstance(row.value, float) and row.value >= 1000 else row.value
    value = f"{value:.3g}" if isinstance(value, float) else value
    return f"{row.name:64} {value:>16}  {row.wanted:16} {row.verdict}".rstrip()


def main(
    tiny: Annotated[bool, typer.Option("--tiny", help="Go through it all at a toy size, on the CPU.")] = False,
    out: Annotated[Path, typer.Option(help="The JSON file to write.")] = Path("outputs/gpu.json"),
) -> None:
    """Check that this machine computes rightly, time it, and train on it. The exit status is 1 if a check fails."""
    with exit_on_error():
        if not tiny and choose_device(ModelConfig()) != "cuda":
            raise InputError("torch finds no NVIDIA GPU. With --tiny, this runs on the CPU.")
    transformers.logging.disable_progress_bar()
    machine = {"machine": describe_machine(), "torch": torch.__version__, "transformers": transformers.__version__}
    rows, started = list[Row](), perf_counter()
    for name in PARTS:
        rows += run_part(name, TINY if tiny else PAPER)
        # After each part, since a rented machine may be taken away.
        write_json(out, machine | {"tiny": tiny, "seconds": perf_counter() - started, "rows": [*map(vars, rows)]})
    print(f"{machine['machine']}, torch {torch.__version__}, {perf_counter() - started:.0f} s. Written to {out}.")
    print("\n".join(map(show, [Row("", "measured", "wanted"), *rows])))
    raise typer.Exit(any(row.verdict == "FAILED" for row in rows))


if __name__ == "__main__":
    typer.run(main)
