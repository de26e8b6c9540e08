"""The tasks of a league night."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from uuid import uuid4

from prefect import task
from prefect.artifacts import create_table_artifact

from mage_pipeline.engines import Engine
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.experiment import Experiment
from mage_pipeline.league import matches
from mage_pipeline.league.entrants import league_games
from mage_pipeline.league.ledger import Ledger, pointer_of, require_pulled, version
from mage_pipeline.league.night import Night, Pairing
from mage_pipeline.log import say
from mage_pipeline.pipeline.launch import without_flow_tag
from mage_pipeline.pipeline.records import crown
from mage_pipeline.pipeline.tracking import open_store, run_name
from mage_pipeline.pipeline.workers import Recipe, unpack
from mage_pipeline.pipeline.workspace import Workspace
from mage_pipeline.report.page import require_own_page, write_report
from mage_pipeline.report.text import print_sheet
from mage_pipeline.report.wording import standings, warnings_of
from mage_pipeline.storage.files import claim
from mage_pipeline.tasks.run import RETRIED, UNCACHED


@contextmanager
def open_nights(experiment: Experiment, workspace: Workspace) -> Iterator[dict[str, Night]]:
    """A night for each game that has a league, by its label."""
    if not (games := league_games(experiment)):
        raise InputError(f"{'games' if experiment.settings.games else 'env.name'}: a league needs a game for two.")
    require_own_page(workspace.league_report)
    with ExitStack() as stack, without_flow_tag():
        nights = {}
        for setup in games:
            require_pulled((ledger := Ledger(setup)).folder)
            stack.enter_context(claim(ledger.inbox, "Wait for its league to end."))
            ledger.open_inbox()
            ledger.open()
            nights[setup.label] = Night(setup, ledger)
        yield nights


@task(task_run_name="{pairing.first.name} against {pairing.second.name}", **UNCACHED, **RETRIED)
def play_match(source: Experiment | Recipe, game: str, engine: Engine, pairing: Pairing) -> dict[str, str]:
    """Play a match into the ledger, which is this task's cache. Returns what went wrong, by entrant."""
    setup = unpack(source).setup(game)
    try:
        pairing.store(matches.play_match(setup, engine, pairing.first, pairing.second), setup.settings)
    except matches.BrokenEntrant as error:
        return dict([error.args])
    return {}


@task(task_run_name="rate the entrants", **UNCACHED)
def rate_entrants(night: Night) -> dict[str, Any]:
    return night.conclude()


@task(task_run_name="publish the table", **UNCACHED)
def publish_table(night: Night, workspace: Workspace, tables: Sequence[dict[str, Any]], played: int) -> str:
    """Publish the last of the tables to the terminal, Prefect, DVC and MLflow, and all in a report.

    Returns the night's outcome in words.
    """
    table, game = tables[-1], f" in {night.ledger.game}" if night.setup.label else ""
    notes = [f"Matches played{game}: {played}. Champion: {table['champion'] or 'none yet'}.", *warnings_of(table)]
    print_sheet(sheet := standings(table)._replace(notes=notes))
    key = re.sub("[^a-z0-9]", "-", f"league-{night.ledger.game}")
    create_table_artifact(sheet.records(), key=key, description=" ".join(notes))
    write_report(workspace.league_report, leagues=tables)
    say(f"The report is {workspace.league_report}.")
    failures = []
    # If one of the two is down, the other still gets the night.
    for mirror in (lambda: _version(night), lambda: _register(night, workspace, table, played)):
        try:
            mirror()
        except MageError as error:
            failures.append(str(error))
    if failures:
        raise MageError(f"the night is in {night.ledger.folder}, but: {' '.join(failures)}")
    return " ".join(notes)


def _version(night: Night) -> None:
    if version(night.ledger.folder, night.setup.settings.league):
        say(f"DVC has the ledger. Commit {pointer_of(night.ledger.folder)} to share it.")


def _register(night: Night, workspace: Workspace, table: dict[str, Any], played: int) -> None:
    experiment, game = night.setup.settings.tracking.experiment, night.ledger.game
    with (
        open_store(workspace.out, experiment) as store,
        store.track(
            run_name(night.setup.settings, "league"), {"mage.league": game, "mage.night": uuid4().hex}
        ) as tracker,
    ):
        ratings = {f"rating/{row['name']}": row["rating"] for row in table["entrants"] if row["rating"] is not None}
        tracker.log_metrics(0, ratings | {"matches_played": played})
        if night.champion and night.champion not in night.broken:
            crown(tracker, f"{experiment}-{game}", night.champion, night.ledger.champion)
