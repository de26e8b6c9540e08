"""Runs side by side. Those that differ only in their seed are pooled."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from mage_pipeline.config import Settings
from mage_pipeline.config.games import split_games
from mage_pipeline.config.params import flatten, read_params
from mage_pipeline.config.sections import ALL
from mage_pipeline.errors import InputError
from mage_pipeline.evaluation.intervals import Estimate, Span, mean_of, span_of, span_of_difference, weighted_sum
from mage_pipeline.evaluation.results import Outcomes, Subset, Values, in_common
from mage_pipeline.pipeline.fingerprint import Fingerprint
from mage_pipeline.pipeline.workspace import Workspace
from mage_pipeline.report.findings import SPLIT_LABELS, evaluated_player
from mage_pipeline.report.wording import Sheet, signed, with_margin
from mage_pipeline.storage.files import digest_of, read_record
from mage_pipeline.tables import EPISODES

_TRAINED = ("train/params.yaml", "train/run.json", "train/metrics.json")
_EVALUATED = ("evaluation/params.yaml", "evaluation/run.json", "evaluation/summary.json")
_TRIALS: dict[str, Any] = {
    "env": {"name", "options", "max_turns"},
    "population": True,
    "trial": {"redeal", "stop_on_success", "seats"},
    "evaluate": {"trials", "seed"},
}


_PLAYED = ("env", "trial", "population", "games")
_ONE_SEED = "With one seed, ± covers only the luck of the trials. A lead needs two seeds or more on each side."


class _Run(NamedTuple):
    name: str
    seed: int | None
    """None for a player that was only evaluated."""
    recipe: dict[str, Any]
    """All besides the seed that may have changed the run's results, by dotted key."""
    trials: str
    """A digest of the evaluation trials. Two runs can be compared trial by trial when it is equal."""
    outcomes: Outcomes
    game: str
    tokens: int | None


def compare(names: Sequence[str], out: Path) -> list[dict[str, Any]]:
    """The results of groups of runs. A name is an output folder, or a DVC experiment or git revision with `out`."""
    games: dict[str, list[_Run]] = defaultdict(list)
    for run in (run for name in dict.fromkeys(names) for run in _read(name, out)):
        games[run.game].append(run)
    return [({"game": game} if game else {}) | group for game, runs in games.items() for group in _compare(runs)]


def _compare(runs: Sequence[_Run]) -> list[dict[str, Any]]:
    groups: dict[str, list[_Run]] = defaultdict(list)
    for run in runs:
        run = run._replace(
            outcomes=in_common([run.outcomes, *(other.outcomes for other in runs if other.trials == run.trials)])[0]
        )
        group = groups[digest_of(run.recipe)]
        if twin := next((other for other in group if other.seed == run.seed), None):
            raise InputError(f"{run.name} and {twin.name} have the same settings and seed. Leave one out.")
        group.append(run)
    recipes = [group[0].recipe for group in groups.values()]
    varied = [key for key in {k: 0 for recipe in recipes for k in recipe} if _differs(key, recipes)]
    first = next(iter(groups.values()))
    return [
        {
            "runs": [run.name for run in group],
            "seeds": [run.seed for run in group if run.seed is not None],
            "tokens": group[0].tokens and round(fmean(run.tokens or 0 for run in group)),
            "settings": {key: group[0].recipe.get(key) for key in varied},
            "results": [
                _result(group, first, subset) for subset in group[0].outcomes.subsets() if subset.opponent == ALL
            ],
        }
        for group in groups.values()
    ]


def _differs(key: str, recipes: Sequence[dict[str, Any]]) -> bool:
    """A player that was only evaluated has no say on the keys of training."""
    values = [recipe.get(key) for recipe in recipes if key in recipe or "agent" not in recipe]
    return any(value != values[0] for value in values)


def _result(group: list[_Run], first: list[_Run], subset: Subset) -> dict[str, Any]:
    rewards, spans = np.array([run.outcomes.rewards for run in group]), [run.outcomes.span for run in group]
    span = span_of(spans)
    figures = {
        "first_episode": _pooled(subset, span, rewards[:, 0]),
        "last_episode": _pooled(subset, span, rewards[:, -1]),
        "gain": _pooled(subset, span_of_difference(span), rewards[:, -1] - rewards[:, 0]),
    }
    # One seed tells nothing of how far seeds differ, which is often further than methods do.
    is_enough = all(len(runs) > 1 or runs[0].seed is None for runs in (group, first))
    if group is not first and group[0].trials == first[0].trials and is_enough:
        span = span_of_difference(span, *(run.outcomes.span for run in first))
        theirs = np.array([run.outcomes.rewards[-1] for run in first])
        figures["lead"] = _pooled(subset, span, rewards[:, -1], -theirs)
    named = {key: value for name, figure in figures.items() for key, value in figure.interval().named(name).items()}
    return {"split": subset.split, **named, "by_seed": [subset.mean(own[-1], span).mean for own in rewards]}


def _pooled(subset: Subset, span: Span, *parts: Values) -> Estimate:
    """The mean of a sum of [seed, trial] arrays. All seeds met the same trials, so their luck does not average out."""
    terms = [subset.mean(np.sum([part.mean(0) for part in parts], 0), span)]
    by_seed = [[subset.mean(rewards, span).mean for rewards in part] for part in parts if len(part) > 1]
    terms += [mean_of(means)._replace(mean=0) for means in by_seed]
    return weighted_sum((1, term) for term in terms)


def _read(name: str, out: Path) -> list[_Run]:
    """The run in each of its games."""
    with _fetched(name, out) as folder:

        def require(file: Path | str) -> Path:
            if not (folder / file).is_file():
                raise InputError(f"{name} is not a trained and evaluated run: it has no {file}.")
            return folder / file

        for file in _EVALUATED:
            require(file)
        evaluated, summary = read_params(folder / _EVALUATED[0]), read_record(folder / _EVALUATED[2])
        outcomes = {
            label: Outcomes(settings, EPISODES.read(require(Path("evaluation/trials", label, EPISODES.file))))
            for label, settings in split_games(evaluated).items()
        }
        if player := evaluated_player(folder / "evaluation"):
            # Two folders may hold players of one name, so each stands alone.
            recipe = {"agent": f"{player}, in {name}", **dict(flatten({"evaluate": _fixed(evaluated)["evaluate"]}))}
        else:
            for file in _TRAINED:
                require(file)
            recipe = _recipe(Workspace(folder), evaluated)
    seed, runs = recipe.pop("seed", None), []
    for label, own in outcomes.items():
        trials = digest_of(own.settings.model_dump(mode="json", include=_TRIALS))
        tokens = (summary["games"][label] if label else summary).get("tokens")
        runs.append(_Run(name, seed, recipe, trials, own, label, tokens))
    return runs


def _recipe(workspace: Workspace, evaluated: Settings) -> dict[str, Any]:
    workspace.check_evaluated()
    trained, played = read_params(workspace.train / "params.yaml"), _fixed(evaluated)
    recipe = dict(flatten(_fixed(trained) | {"evaluate": played["evaluate"]}))
    recipe["train.iterations"] = trained.train.iterations
    recipe |= {f"digest of {key}": digest for key, digest in workspace.training_record()["digests"].items()}
    # An evaluation may have been given other settings than its training.
    return recipe | {
        f"evaluated with {key}": value
        for key, value in flatten({section: played.get(section, {}) for section in _PLAYED})
        if value != recipe.get(key)
    }


def _fixed(settings: Settings) -> dict[str, Any]:
    return Fingerprint(settings.model_dump(mode="json"), {}).fixed


@contextmanager
def _fetched(name: str, out: Path) -> Iterator[Path]:
    if Path(name).is_dir():
        yield Path(name)
        return
    import dvc.api
    from dvc.exceptions import DvcException

    with TemporaryDirectory() as folder:
        try:
            files = dvc.api.DVCFileSystem(rev=name)
            files.repo.get_rev()  # Outside a repository, DVC would ignore the name and read the present folder.
            trials = files.find((out / "evaluation/trials").as_posix())
            episodes = [path[path.rindex("evaluation/trials/") :] for path in trials if path.endswith(EPISODES.file)]
            for file in (*_TRAINED, *_EVALUATED, *episodes):
                if files.exists(path := (out / file).as_posix()):
                    Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
                    files.get_file(path, str(Path(folder, file)))
        except (DvcException, OSError) as error:
            raise InputError(
                f"'{name}' is no folder, and DVC cannot read it as an experiment or revision: {error}"
            ) from None
        yield Path(folder)


def comparison_sheets(groups: Sequence[dict[str, Any]]) -> Iterator[Sheet]:
    for game, own in groupby(groups, lambda group: group.get("game")):
        yield from _sheets([*own], f"Runs in {game}" if game else "Runs")


def _label(names: Sequence[str]) -> str:
    """Names that differ only in their last part become `outputs/a-{0,1}`, so that many seeds do not widen a column."""
    start = names[0].rpartition("-")[0] + "-"
    is_series = len(names) > 1 and all(name.startswith(start) for name in names)
    return f"{start}{{{','.join(name.removeprefix(start) for name in names)}}}" if is_series else ", ".join(names)


def _contrasted(values: Sequence[Any]) -> list[str]:
    """Long pools begin alike, so the opponents that all of them have are left out."""
    if all(isinstance(pool, list) and all(isinstance(entry, dict) for entry in pool) for pool in values):
        own = [[entry for entry in pool if any(entry not in other for other in values)] for pool in values]
        values = [f"… and {rest}" if rest else "…" for rest in own] if any(own) else values
    return [f"{value!s:.60}" for value in values]


def _sheets(groups: Sequence[dict[str, Any]], heading: str) -> Iterator[Sheet]:
    labels = [_label(group["runs"]) for group in groups]
    differences = [[key, *_contrasted([group["settings"][key] for group in groups])] for key in groups[0]["settings"]]
    seeds = ["seeds", *(", ".join(map(str, group["seeds"])) for group in groups)]
    tokens = ["tokens in an evaluation", *(f"{group['tokens']:,}" if group["tokens"] else "" for group in groups)]
    yield Sheet([heading, *labels], [seeds, *differences, tokens])
    for split, title in SPLIT_LABELS.items():
        results: list[dict[str, Any]] = [
            next((row for row in group["results"] if row["split"] == split), {}) for group in groups
        ]
        measures = {
            "first_episode": "first episode",
            "last_episode": "last episode",
            "gain": "gain",
            "lead": "lead over the first column",
        }
        rows = [
            [label, *(with_margin(row, name) if name in row else "" for row in results)]
            for name, label in measures.items()
            if any(name in row for row in results)
        ]
        if rows:
            rows.insert(
                2, ["last episode, by seed", *(" ".join(map(signed, row.get("by_seed", ()))) for row in results)]
            )
            has_one_seed = any(len(group["seeds"]) == 1 for group in groups)
            yield Sheet([title, *labels], rows, [_ONE_SEED] if has_one_seed else [])
