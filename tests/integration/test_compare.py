import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx
from scipy import stats
from support import command

from mage_pipeline.config.params import read_params, to_yaml
from mage_pipeline.storage.files import read_json
from mage_pipeline.tables import EPISODES

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def variant(tiny_run):
    """A copy of the tiny run, with other settings and a constant added to each reward after the first episode."""

    def make(name, shift=0.0, **overrides):
        for folder in ("train", "evaluation"):
            shutil.copytree(tiny_run / folder, Path(name, folder), ignore=shutil.ignore_patterns("rollouts"))
        params, file = Path(name, "train/params.yaml"), Path(name, "evaluation/trials", EPISODES.file)
        params.write_text(to_yaml(read_params(params, overrides).model_dump(mode="json")))
        EPISODES.write(
            file, [replace(row, reward=row.reward + shift * (row.episode > 0)) for row in EPISODES.read(file)]
        )
        return name

    return make


def compared(*runs):
    return json.loads(command("compare", "--json", *runs))["groups"]


def test_single_runs_keep_their_own_intervals_and_claim_no_lead(variant, tiny_run):
    first, second = compared(tiny_run, variant("faster", 0.25, **{"train.learning_rate": 1, "train.pack_tokens": 9}))
    assert (first["settings"], second["settings"]) == ({"train.learning_rate": 0.001}, {"train.learning_rate": 1})
    own = read_json(tiny_run / "evaluation/summary.json")["results"][2]
    assert (first["results"][0]["last_episode_low"], first["results"][0]["gain"]) == approx(
        (own["reward_low"], own["gain"])
    )
    assert ("lead" in second["results"][0], second["results"][0]["by_seed"]) == (False, [approx(own["reward"] + 0.25)])
    table = command("compare", tiny_run, "faster")
    assert all(text in table for text in ("train.learning_rate", "A lead needs two seeds", "Held-out"))


def test_seeds_are_pooled_and_their_spread_counts(variant, tiny_run):
    shifts = [0.1, 0.5, 0.6]
    seeds = [variant(f"s-{seed}", shift, seed=seed, **{"train.kl": 1}) for seed, shift in enumerate(shifts)]
    assert "lead" not in compared(tiny_run, *seeds)[1]["results"][0]
    first, pooled = compared(tiny_run, variant("again", seed=1), *seeds)
    assert pooled["results"][0]["by_seed"] == approx([first["results"][0]["last_episode"] + shift for shift in shifts])
    assert (pooled["runs"], pooled["seeds"]) == (seeds, [0, 1, 2])
    assert f"{tiny_run}, again   s-{{0,1,2}}" in command("compare", tiny_run, "again", *seeds)
    interval = stats.ttest_1samp(shifts, 0).confidence_interval()
    assert (pooled["results"][0]["lead_low"], pooled["results"][0]["lead_high"]) == approx(tuple(interval), abs=0.005)


def test_runs_that_met_other_trials_are_not_paired(variant, tiny_run):
    others = [variant(f"other{seed}", seed=seed) for seed in (0, 1)]
    for params in (Path(name, "evaluation/params.yaml") for name in others):
        params.write_text(to_yaml(read_params(params, {"evaluate.seed": 1}).model_dump(mode="json")))
    _, other = compared(tiny_run, variant("again", seed=1), *others)
    assert (other["settings"], other["seeds"]) == ({"evaluate.seed": 1}, [0, 1])
    assert "lead" not in other["results"][0]


def test_what_would_mislead_is_refused(variant, tiny_run):
    assert "same settings and seed" in command("compare", tiny_run, variant("twin"), status=2)
    Path(variant("stale"), "train/metrics.json").write_text('{"iteration": 50}')
    assert "Evaluate it again" in command("compare", "stale", status=2)
    assert "Evaluate it again" in command("report", "--out", "stale", status=2)
    assert "not a trained and evaluated run" in command("compare", ".", status=2)
    assert "'gone' is no folder" in command("compare", "gone", status=2)


def test_pools_are_shown_by_what_differs(variant, tiny_run):
    pool = read_params(tiny_run / "train/params.yaml").population.model_dump()["train"]
    wider = variant("wider", **{"population.train": [*pool, {"name": "cycler", "kind": "cycler"}]})
    table = command("compare", tiny_run, wider)
    [row] = (line.split() for line in table.splitlines() if line.strip().startswith("population.train"))
    assert row[1:6] == ["…", "…", "and", "[{'name':", "'cycler',"]
