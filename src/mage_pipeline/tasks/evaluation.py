"""The tasks of evaluation."""

from collections.abc import Sequence
from pathlib import Path

from mage_pipeline.evaluation.results import summarise
from mage_pipeline.population.sampling import evaluation_matchups
from mage_pipeline.tables import EPISODES, MATCHUPS, RESULTS
from mage_pipeline.tasks.caching import cached
from mage_pipeline.tasks.playing import rows
from mage_pipeline.tasks.run import Ref, Run


@cached
def draw_matchups(run: Run, into: Path) -> None:
    MATCHUPS.write(into / MATCHUPS.file, evaluation_matchups(run.experiment))


@cached
def score_trials(run: Run, into: Path, played: Sequence[Ref]) -> None:
    RESULTS.write(into / RESULTS.file, summarise(run.experiment, rows(run, EPISODES, played)))
