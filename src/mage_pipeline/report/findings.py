"""All that an evaluation found in one game, the paper's figures to set beside it, and how findings are published."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from mage_pipeline.config import Settings
from mage_pipeline.config.games import split_games
from mage_pipeline.config.params import read_params
from mage_pipeline.config.sections import ALL
from mage_pipeline.storage.files import FORMAT, read_json, read_record, write_json
from mage_pipeline.training.metrics import FEW_OPPONENTS, shown_episodes

Row = Mapping[str, Any]

AGENT_LABELS = {
    "random": "random play",
    "base": "before training",
    "warmup": "after imitation",
    "resumed": "when resumed",
    "no_memory": "memory removed",
    "swapped": "memory swapped",
    "trained": "after training",
}
SPLIT_LABELS = {"train": "Training opponents", "heldout": "Held-out opponents"}
YARDSTICK_LABELS = {
    "uniform": "uniform play",
    "best_member": "the pool's best",
    "memoryless": "best without memory",
    "adaptive": "best possible",
    "best_response": "opponent known",
}


@dataclass(frozen=True)
class Findings:
    settings: Settings
    summary: Row
    controls: Mapping[str, Row]
    bounds: Mapping[str, Row]
    """The exact yardsticks of each split that has them."""
    label: str = AGENT_LABELS["trained"]
    game: str = ""
    """The game's label, in a run of several."""

    @property
    def agents(self) -> dict[str, Row]:
        """The controls, and then the agent itself as `trained`."""
        return {**self.controls, "trained": self.summary}

    @cached_property
    def episodes(self) -> list[int]:
        """The episodes that get a column."""
        return shown_episodes(self.settings.evaluation_episodes)

    @property
    def where(self) -> str:
        return f" in {self.game}" if self.game else ""

    @property
    def has_one_episode(self) -> bool:
        return self.settings.evaluation_episodes == 1

    @cached_property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(row["split"] for row in self.summary["results"]))

    def label_of(self, agent: str) -> str:
        return self.label if agent == "trained" else AGENT_LABELS[agent]

    def opponents(self, split: str) -> list[str]:
        return [entry.name for entry in self.settings.population.pool(split)]

    def is_crowded(self, split: str) -> bool:
        """Whether the split has too many opponents to list."""
        return len(self.settings.population.pool(split)) > FEW_OPPONENTS

    def last_rewards(self, agent: str, split: str) -> dict[str, float]:
        """An agent's reward in the last episode against each opponent, from the best to the worst."""
        rewards = {name: self.rows(agent, split, name)[-1]["reward"] for name in self.opponents(split)}
        return dict(sorted(rewards.items(), key=lambda pair: -pair[1]))

    def rows(self, agent: str, split: str, opponent: str = ALL, table: str = "results") -> Sequence[Row]:
        """An agent's rows of results against one opponent, or all, in the order of the episodes."""
        return self._rows.get((agent, table, split, opponent), [])

    @cached_property
    def _rows(self) -> dict[tuple[str, ...], list[Row]]:
        rows: dict[tuple[str, ...], list[Row]] = {}
        for (agent, summary), table in product(self.agents.items(), ("results", "subgroups", "lead", "behaviour")):
            for row in summary.get(table, ()):
                rows.setdefault((agent, table, row["split"], row["opponent"]), []).append(row)
        return rows

    def solved_seats(self, split: str) -> Sequence[Row]:
        """Each seat's exact yardsticks for the last episode. There are none if trials stop early."""
        return self.bounds[split]["seats"] if split in self.bounds and not self.settings.trial.stop_on_success else []

    def yardsticks(self, split: str) -> dict[str, float]:
        """Those of the yardsticks that the game has, as means over the seats."""
        seats = self.solved_seats(split)
        return {name: fmean(seat[name] for seat in seats) for name in YARDSTICK_LABELS if all_have(seats, name)}

    def winnable(self, split: str) -> float | None:
        """The ceiling on Pass@k under the paper's protocol."""
        seats = self.bounds[split]["seats"] if split in self.bounds and follows_paper(self.settings) else []
        return fmean(seat["winnable"] for seat in seats) if all_have(seats, "winnable") else None


def by_game(games: Sequence[Findings], record: Callable[[Findings], Row]) -> Row:
    """The record of a run's only game. Of several, each one's is under `games` and its label."""
    return {"games": {findings.game: record(findings) for findings in games}} if games[0].game else record(games[0])


def write_findings(folder: Path, games: Sequence[Findings]) -> None:
    write_json(folder / "summary.json", {"format": FORMAT, **by_game(games, lambda findings: findings.summary)})
    write_json(folder / "controls.json", by_game(games, lambda findings: findings.controls))
    write_json(
        folder / "bounds.json", {"format": FORMAT, **by_game(games, lambda findings: {"splits": findings.bounds})}
    )


def read_findings(folder: Path) -> list[Findings]:
    """The findings in each of the run's games."""
    records = (
        read_record(folder / "summary.json"),
        read_json(folder / "controls.json"),
        read_record(folder / "bounds.json"),
    )
    games, agent = [], evaluated_player(folder) or AGENT_LABELS["trained"]
    for label, settings in split_games(read_params(folder / "params.yaml")).items():
        summary, controls, bounds = (record["games"][label] if label else record for record in records)
        games.append(Findings(settings, summary, controls, bounds["splits"], agent, label))
    return games


def evaluated_player(folder: Path) -> str | None:
    """The name that `eval --out` was given. None if the evaluation is of the agent that was trained beside it."""
    name: str | None = read_record(folder / "run.json").get("agent")
    return name


def all_have(seats: Sequence[Row], name: str) -> bool:
    return bool(seats) and all(seat.get(name) is not None for seat in seats)


def yardstick_label(name: str, seats: Sequence[Row]) -> str:
    """The label, with the name of the strategy that a yardstick stands for, if it has one."""
    names = dict.fromkeys(seat[f"{name}_name"] for seat in seats if seat.get(f"{name}_name"))
    return f"{YARDSTICK_LABELS[name]} ({', '.join(names)})" if names else YARDSTICK_LABELS[name]


_PASS_AT_K = {
    "kuhn_poker": {ALL: 0.656, "cfr": 0.508, "cfr_greedy": 0.508},
    "tic_tac_toe": {"mcts_100": 0.672},
    "sokoban": {"two_boxes": 0.773, "one_box": 0.914, "three_boxes": 0.461},
    "alfworld": {"seen": 0.914, "unseen": 0.789},
    "webshop": {"test_goals": 1.0},
}
"""The paper's own figures for MAGE (Yang et al., arXiv 2603.03680). Only its protocol can be set against them."""
_KUHN_POOL = {"conservative": 0.3, "aggressive": 0.3, "intermediate": 0.4}


def follows_paper(settings: Settings) -> bool:
    return settings.trial.stop_on_success and not settings.trial.redeal


def papers_figures(settings: Settings) -> dict[tuple[str, str], float]:
    """The paper's Pass@k, by split and opponent, for the rows of our results that have a counterpart there."""
    known = _PASS_AT_K.get(settings.env.name.lower(), {}) if follows_paper(settings) else {}
    if settings.env.options.get("data", True) is None:  # Generated samples are not the paper's tasks.
        return {}
    figures = {}
    for split in ("train", "heldout"):
        pool = settings.population.pool(split)
        total = sum(entry.weight for entry in pool)
        if (
            ALL in known
            and {entry.kind: round(entry.weight / total, 9) for entry in pool if entry.weight} == _KUHN_POOL
        ):
            figures[split, ALL] = known[ALL]
        figures |= {(split, entry.name): known[entry.name] for entry in pool if entry.name in known}
    return figures
