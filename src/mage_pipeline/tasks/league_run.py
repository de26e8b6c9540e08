"""The league's task, and the bookkeeping around a night."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from prefect import State, Task, task
from prefect.artifacts import create_table_artifact
from prefect.states import Completed

from mage_pipeline.errors import MageError
from mage_pipeline.experiment import Experiment, load_experiment
from mage_pipeline.league import matches
from mage_pipeline.league.ledger import Ledger
from mage_pipeline.league.matches import BrokenEntrant
from mage_pipeline.league.night import Night, Pairing
from mage_pipeline.league.versioning import pointer_of, require_pulled, version
from mage_pipeline.params import Overrides
from mage_pipeline.report.page import require_own_page, write_report
from mage_pipeline.report.progress import say
from mage_pipeline.report.standings import standings, warnings_of
from mage_pipeline.report.text import print_sheet
from mage_pipeline.rollout.agents import Relay
from mage_pipeline.tasks.connection import without_flow_tag
from mage_pipeline.tasks.remote import Recipe, connect, unpack
from mage_pipeline.tracking import open_store
from mage_pipeline.workspace import Workspace, claim

if TYPE_CHECKING:
    from mage_pipeline.tasks.cluster import Cluster


class LeagueRun:
    def __init__(self, night: Night, workspace: Workspace, cluster: "Cluster | None") -> None:
        self.night, self.workspace, self.cluster = night, workspace, cluster
        self.relays: Sequence[Relay] = cluster.relays if cluster else [None]
        self.played = 0

    def rounds(self) -> Iterator[list[Pairing]]:
        """The missing pairings, as many at a time as there are workers."""
        missing = self.night.missing()
        while pairings := list(islice(missing, len(self.relays))):
            yield pairings

    @without_flow_tag()
    def play(self, pairings: Sequence[Pairing]) -> None:
        source = self.cluster.recipe if self.cluster else self.night.experiment
        tasks = [_match_task(source, pairing, relay) for pairing, relay in zip(pairings, self.relays, strict=False)]
        outcomes = self.cluster.run(tasks, (BrokenEntrant,)) if self.cluster else map(_attempt, tasks)
        for pairing, outcome in zip(pairings, outcomes, strict=True):
            if isinstance(outcome, BrokenEntrant):
                self.night.broken.setdefault(*outcome.args)
            else:
                self.played += 1
                say(f"Played {pairing.first.name} against {pairing.second.name}.")

    def publish(self, table: dict[str, Any]) -> State[None]:
        """To the terminal, Prefect, a report, DVC and MLflow. Returns the state in which the night ends."""
        ledger, sheet = self.night.ledger, standings(table)
        notes = [f"Matches played: {self.played}. Champion: {table['champion'] or 'none yet'}.", *warnings_of(table)]
        print_sheet(sheet._replace(notes=notes))
        rows = [dict(zip(sheet.header, row, strict=True)) for row in sheet.rows]
        create_table_artifact(rows, key=re.sub("[^a-z0-9]", "-", f"league-{ledger.game}"), description=" ".join(notes))
        write_report(self.workspace.league_report, league=table)
        say(f"The report is {self.workspace.league_report}.")
        failures = []
        for mirror in (self._version, self._register):  # If one is down, the other still gets the night.
            try:
                mirror(table)
            except MageError as error:
                failures.append(str(error))
        if failures:
            raise MageError(f"the night is in {ledger.folder}, but: {' '.join(failures)}")
        name = "Regression" if table["regression"] else "Incomplete" if self.night.broken else "Completed"
        return Completed(name=name, message=" ".join(notes))

    def _version(self, _: dict[str, Any]) -> None:
        folder = self.night.ledger.folder
        if version(folder, self.night.experiment.settings.league):
            say(f"DVC has the ledger. Commit {pointer_of(folder)} to share it.")

    def _register(self, table: dict[str, Any]) -> None:
        night, experiment = self.night, self.night.experiment.settings.tracking.experiment
        tags = {"mage.league": night.ledger.game, "mage.night": uuid4().hex}
        with open_store(self.workspace.out, experiment) as store, store.track(tags) as tracker:
            ratings = {f"rating/{row['name']}": row["rating"] for row in table["entrants"] if row["rating"] is not None}
            tracker.log_metrics(0, ratings | {"matches_played": self.played})
            if night.champion and night.champion not in night.broken:
                tracker.crown(f"{experiment}-{night.ledger.game}", night.champion, night.ledger.champion)


def _match_task(source: Experiment | Recipe, pairing: Pairing, relay: Relay) -> Task[[], None]:
    # The ledger is this task's cache.
    @task(task_run_name=f"{pairing.first.id[:6]}-{pairing.second.id[:6]}", persist_result=False)
    def play_match() -> None:
        experiment = unpack(source)
        pairing.store(matches.play_match(experiment, pairing.first, pairing.second, relay), experiment.settings)

    return play_match


def _attempt(match: Task[[], None]) -> BrokenEntrant | None:
    try:
        return match()
    except BrokenEntrant as error:
        return error


@contextmanager
def open_league(params: str, out: str, overrides: Overrides) -> Iterator[LeagueRun]:
    experiment = load_experiment(params, out, overrides)
    ledger = Ledger(experiment)
    require_pulled(ledger.folder)
    require_own_page(Workspace(out).league_report)
    with claim(ledger.inbox, "Wait for its league to end."):
        ledger.open_inbox()
        ledger.open()
        night = Night(experiment, ledger)
        with connect(experiment) as cluster:
            yield LeagueRun(night, Workspace(out), cluster)
