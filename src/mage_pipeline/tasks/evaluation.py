"""The tasks of evaluation."""

from collections.abc import Sequence
from pathlib import Path

from mage_pipeline.evaluation import controls
from mage_pipeline.evaluation.bounds import Yardsticks
from mage_pipeline.evaluation.exploitability import exploitability
from mage_pipeline.evaluation.results import Outcomes
from mage_pipeline.files import FORMAT, write_json
from mage_pipeline.population.sampling import evaluation_matchups
from mage_pipeline.tables import DIFFERENCES, EPISODES, MATCHUPS, MEMORIES
from mage_pipeline.tasks.caching import cached
from mage_pipeline.tasks.playing import kept_rows, rows, trials_so_far
from mage_pipeline.tasks.run import Agent, Ref, Run


@cached
def draw_matchups(run: Run, into: Path) -> None:
    MATCHUPS.write(into / MATCHUPS.file, evaluation_matchups(run.experiment))


@cached
def lend_memories(run: Run, into: Path, control: str, played: Sequence[Ref]) -> None:
    """The same matchups, each with the memory that the control gives it."""
    MATCHUPS.write(into / MATCHUPS.file, rows(run, MATCHUPS, played))
    MEMORIES.write(into / MEMORIES.file, controls.lend_memories(run.experiment, control, trials_so_far(run, played)))


@cached
def score_trials(run: Run, into: Path, played: Sequence[Ref], trained: Sequence[Ref]) -> None:
    """An agent's results, and the trained agent's lead over it."""
    own, best = (Outcomes(run.experiment.settings, kept_rows(run, EPISODES, refs)) for refs in (played, trained))
    write_json(into / "summary.json", own.summary())
    DIFFERENCES.write(into / DIFFERENCES.file, best.lead_over(own))


@cached
def measure_exploitability(run: Run, into: Path, agent: Agent) -> None:
    player = run.shards()[0].seat(agent)  # On Ray, the workers hold the GPUs.
    write_json(into / "exploitability.json", exploitability(run.experiment, player))


@cached
def compute_bounds(run: Run, into: Path) -> None:
    write_json(into / "bounds.json", {"format": FORMAT, "splits": Yardsticks(run.experiment).where_known()})
