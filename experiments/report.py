"""The matrix as a table and a plot, with the exact yardsticks beside it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.cells import OUT, Cell, read_cells
from mage_pipeline.errors import exit_on_error
from mage_pipeline.pipeline.comparison import compare
from mage_pipeline.report.findings import YARDSTICK_LABELS, read_findings
from mage_pipeline.report.wording import signed, with_margin
from mage_pipeline.storage.files import write_json, write_text

_Study = dict[str, Any]
_LINES = {"uniform": ":", "memoryless": "--", "adaptive": "-"}


def summarise(cells: Sequence[Cell]) -> _Study:
    """Against the preset's pool, whatever a variant trained on."""
    folders = {cell.name: OUT / "runs" / cell.name for cell in cells}
    variants, split = {}, cells[0].split
    for variant in dict.fromkeys(cell.variant for cell in cells):
        # Beside the first variant, for its paired lead.
        names = [cell.name for cell in cells if cell.variant in (cells[0].variant, variant)]
        group = compare([str(folders[name]) for name in names], OUT)[-1]
        variants[variant] = next(row for row in group["results"] if row["split"] == split)
    findings = read_findings(folders[cells[0].name] / "evaluation")[0]
    return {"variants": variants, "yardsticks": findings.yardsticks(split)}


def as_markdown(name: str, study: _Study) -> str:
    exact = ", ".join(f"{YARDSTICK_LABELS[key]} {signed(value)}" for key, value in study["yardsticks"].items())
    lines = [[f"`{name}`", "first episode", "last episode", "by seed", f"lead over `{next(iter(study['variants']))}`"]]
    lines.append(["---"] * len(lines[0]))
    for variant, row in study["variants"].items():
        ends = [with_margin(row, episode) for episode in ("first_episode", "last_episode")]
        lead = with_margin(row, "lead") if "lead" in row else ""
        lines.append([f"`{variant}`", *ends, " ".join(map(signed, row["by_seed"])), lead])
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return f"{table}\nExact, for the last episode: {exact}.\n" if exact else table


def _draw(axes: Axes, name: str, study: _Study) -> None:
    for place, row in enumerate(study["variants"].values()):
        axes.plot(
            [row["last_episode_low"], row["last_episode_high"]],
            [place, place],
            color="#0072b2",
            alpha=0.3,
            linewidth=7,
            solid_capstyle="butt",
            label="95% interval",
        )
        axes.plot(row["by_seed"], [place] * len(row["by_seed"]), "o", color="#0072b2", markersize=4, label="a seed")
    for key, value in study["yardsticks"].items():
        if key in _LINES:
            axes.axvline(value, color="black", linestyle=_LINES[key], linewidth=0.8, label=YARDSTICK_LABELS[key])
    count = len(study["variants"])
    axes.set_yticks(range(count), list(study["variants"]))
    axes.set(title=name, xlabel="reward in the last episode", ylim=(count - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    cells: dict[str, list[Cell]] = defaultdict(list)
    for cell in read_cells():
        cells[cell.study].append(cell)
    studies = {name: summarise(cell) for name, cell in cells.items()}
    tables = "\n".join(as_markdown(*study) for study in studies.items())
    write_json(OUT / "report/results.json", studies)
    write_text(OUT / "report/results.md", tables)
    figure = Figure(figsize=(4.2 * len(studies), 3.8), layout="constrained")
    for axes, study in zip(figure.subplots(1, len(studies), squeeze=False)[0], studies.items(), strict=True):
        _draw(axes, *study)
    entries = {label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(
        entries.values(),
        entries.keys(),
        loc="outside lower center",
        ncols=len(entries),
        frameon=False,
        fontsize="small",
    )
    figure.savefig(OUT / "report/results.png", dpi=130)
    print(tables)


if __name__ == "__main__":
    with exit_on_error():
        main()
