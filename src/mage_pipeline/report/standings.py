"""The league's table in words."""

from mage_pipeline.report.findings import Row
from mage_pipeline.report.wording import Sheet, with_margin


def standings(table: Row) -> Sheet:
    rows = []
    for entrant in table["entrants"]:
        marks = {
            "champion": entrant["name"] == table["champion"],
            "anchor": entrant["name"] == table["anchor"],
            "opponent": entrant.get("opponent"),
            "retired": entrant["retired"],
            "broken": entrant["broken"],
        }
        rating = "" if entrant["rating"] is None else with_margin(entrant, "rating")
        rows.append([entrant["name"], entrant["kind"], rating, ", ".join(mark for mark in marks if marks[mark])])
    return Sheet(["entrant", "kind", "rating", "status"], rows)


def verdicts(table: Row) -> Sheet:
    rows = [
        [
            verdict["challenger"],
            verdict["incumbent"],
            verdict["date"],
            with_margin(verdict, "lead"),
            "yes" if verdict["promoted"] else "no",
        ]
        for verdict in reversed(table["verdicts"])
    ]
    return Sheet(["challenger", "incumbent", "date", "lead", "promoted"], rows)


def warnings_of(table: Row) -> list[str]:
    warnings = [
        f"{entrant['name']} is broken: {entrant['broken']}" for entrant in table["entrants"] if entrant["broken"]
    ]
    if dropped := sum(table["trials"] - payoff.get("deals", table["trials"]) for payoff in table["payoffs"]) // 2:
        warnings.append(f"Dropped: {dropped} deals failed, and are left out of their matches.")
    if worse := table["regression"]:
        lead = with_margin(worse, "lead")
        warnings.insert(0, f"Regression: the newest checkpoint, {worse['name']}, rates {lead} against the champion.")
    return warnings
