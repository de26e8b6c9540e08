"""Where a game's league keeps its entrants, matches and champion."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from mage_pipeline.envs.registry import BUILT_IN
from mage_pipeline.experiment import Experiment
from mage_pipeline.files import FORMAT, copy_folder, digest_path, read_record, write_json


class Verdict(NamedTuple):
    """A challenger's rating less the incumbent's, with the interval that decided."""

    date: str
    rules: str
    challenger: str
    incumbent: str
    lead: float
    lead_low: float
    lead_high: float
    promoted: bool


class Ledger:
    def __init__(self, experiment: Experiment) -> None:
        name = experiment.settings.env.name.lower()
        self.game = name if name in BUILT_IN else re.sub(r"\W", "_", experiment.game.__name__).lower()
        self.folder = Path(experiment.settings.league.folder, self.game)
        self.inbox = self.folder.parent / "inbox" / self.game
        """Training writes only here, outside what DVC versions, so that no checkout can take a new entrant away."""
        self.entrants, self.table = self.folder / "entrants", self.folder / "table.json"
        self.champion, self._verdicts = self.folder / "champion", self.folder / "verdicts.json"

    def open_inbox(self) -> Path:
        self.inbox.mkdir(parents=True, exist_ok=True)
        (self.inbox.parent / ".gitignore").write_text("*\n")
        return self.inbox

    def match(self, rules: str, first: str, second: str) -> Path:
        return self.folder / "matches" / rules / f"{first}-{second}.parquet"

    def verdicts(self) -> list[Verdict]:
        return [Verdict(**each) for each in read_record(self._verdicts)["verdicts"]] if self._verdicts.exists() else []

    def add_verdicts(self, verdicts: Iterable[Verdict]) -> None:
        write_json(
            self._verdicts, {"format": FORMAT, "verdicts": [each._asdict() for each in (*self.verdicts(), *verdicts)]}
        )

    def champion_id(self) -> str | None:
        return next((each.challenger for each in reversed(self.verdicts()) if each.promoted), None)

    def copy_champion(self, entrant: Path) -> None:
        if not self.champion.exists() or digest_path(self.champion) != digest_path(entrant):
            copy_folder(entrant, self.champion)

    def read_table(self) -> dict[str, Any] | None:
        return read_record(self.table) if self.table.exists() else None
