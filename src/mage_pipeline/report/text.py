"""Results as a table in the terminal."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mage_pipeline.experiment import ALL

Rows = Sequence[Mapping[str, Any]]
"""The `results` of a summary.json."""

AGENT_LABELS = {"base": "before training", "warmup": "after warm-up", "trained": "after training"}
SPLIT_LABELS = {"train": "Training opponents", "heldout": "Held-out opponents"}


def print_results(agents: Mapping[str, Rows], apart: Iterable[str] = ()) -> None:
    """Each split's mean for every agent, then each opponent for the last agent."""
    apart = set(apart)
    last = list(agents)[-1]
    lines: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for agent, rows in agents.items():
        for row in rows:
            name = row["opponent"]
            if name == ALL or agent == last:
                label = f"  {name}{' *' * (name in apart)}" if name != ALL else f"all, {AGENT_LABELS.get(agent, agent)}"
                lines[row["split"]][label].append(f"{row['reward']:+.2f} ±{row['reward_high'] - row['reward']:.2f}")

    episodes = 1 + max(row["episode"] for row in agents[last])
    table = Table("Reward, 95% interval", *(f"episode {n + 1}" for n in range(episodes)), box=box.SIMPLE_HEAD)
    for split, labelled in lines.items():
        table.add_row(SPLIT_LABELS[split], style="bold")
        for label, cells in labelled.items():
            table.add_row(Text(label), *cells)
        table.add_section()
    console = Console(width=48 + 14 * episodes, highlight=False)
    console.print(table)
    if apart:
        console.print("  * Reported apart, and not part of 'all'.\n")
