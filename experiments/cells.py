"""The cells of the matrix. Run as a stage, this freezes the settings of each, with the digests of its code."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from mage_pipeline.config import Section, Settings
from mage_pipeline.config.params import flatten, read_yaml, to_yaml
from mage_pipeline.config.validation import Name, Options, parse
from mage_pipeline.core.types import Split
from mage_pipeline.errors import InputError, exit_on_error, suggest
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.pipeline.fingerprint import fingerprint
from mage_pipeline.pipeline.matrix import vary
from mage_pipeline.storage.files import write_json, write_text

MATRIX, VARIANTS = Path("experiments/matrix.yaml"), Path("experiments/variants.yaml")
OUT = Path("experiments/outputs")


class _Study(Section):
    preset: Name
    changes: Options = Field(default_factory=dict)
    split: Split = "train"
    """The pool on which the variants are compared."""
    variants: tuple[Name, ...] = Field(min_length=1)


class Cell(NamedTuple):
    study: str
    variant: str
    seed: int
    train: Settings
    evaluate: Settings
    split: Split

    @property
    def name(self) -> str:
        return f"{self.study}-{self.variant}-{self.seed}"


def read_cells() -> Iterator[Cell]:
    studies, variants = read_yaml(MATRIX), read_yaml(VARIANTS)
    seeds = studies.pop("seeds")
    for name, study in ((name, parse(_Study, data, name)) for name, data in studies.items()):
        for variant in study.variants:
            if variant not in variants:
                raise InputError(f"{name}.variants: {VARIANTS} has no '{variant}'. {suggest(variant, variants)}")
            for seed in seeds:
                common = {**dict(flatten(study.changes, keep_empty=True)), "seed": seed, "league.publish_every": 0}
                train, evaluate = vary(Path(study.preset), common, variants[variant])
                yield Cell(name, variant, seed, train, evaluate, study.split)


def _freeze(cell: Cell) -> None:
    folder, digests = OUT / "resolved" / cell.name, {}
    for stage, settings in (("train", cell.train), ("evaluate", cell.evaluate)):
        inputs = fingerprint(resolve(settings), stage)
        write_text(folder / f"{stage}.yaml", to_yaml(inputs.params))
        digests[stage] = inputs.digests
    write_json(folder / "digests.json", digests)


if __name__ == "__main__":
    with exit_on_error():
        for cell in read_cells():
            _freeze(cell)
