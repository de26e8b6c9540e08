import json
from pathlib import Path

import pytest
from pytest import approx
from support import command, write_params

pytestmark = pytest.mark.usefixtures("in_tmp_path")
PAPERS_PROTOCOL = {"redeal": False, "stop_on_success": True}


def run(params, *arguments, status=0):
    Path("params.yaml").write_text(params)
    return command("eval", *arguments, status=status)


def results(params, *arguments):
    rows = json.loads(run(params, "--json", *arguments))["results"]
    return {(row["split"], row["opponent"], row["episode"]): row for row in rows}


def test_eval_seats_a_scripted_agent():
    rows = results("", "--agent", "paper_100", "--trials", "10")
    assert [rows["heldout", name, 2]["reward"] for name in ("rock_100", "paper_100", "scissors_100")] == [1, 0, -1]
    assert (rows["heldout", "rock_100", 0]["trials"], rows["heldout", "all", 0]["trials"]) == (10, 100)


def test_a_coin_flip_gets_its_exact_pass_at_k_under_the_papers_protocol():
    params = (
        "{env: {name: kuhn_poker}, trial: {redeal: no, stop_on_success: yes, seats: [0]}, population: {heldout: []}}"
    )
    rows = results(params, "--agent", "random", "--trials", "800")
    assert [rows["train", "all", n]["pass_at_k"] for n in (0, 2)] == approx([0.5042, 0.5987], abs=0.03)
    assert rows["train", "all", 0]["reward"] == approx(-13 / 60, abs=0.08)


def test_eval_prints_a_table_for_the_base_model():
    table = run("{model: {name: tiny-qwen3}, evaluate: {episodes: 4}}", "--agent", "base", "--trials", "2")
    assert "episode 4" in table
    assert "counter *" in table


def test_all_covers_every_held_out_opponent_and_subgroups_stand_beside_it():
    summary = json.loads(run("", "--json", "--agent", "paper_100", "--trials", "10"))
    last = {
        row["opponent"]: row["reward"] for row in summary["results"] if (row["split"], row["episode"]) == ("heldout", 2)
    }
    apart = [last.pop(name) for name in ("two_favourites", "cycler", "cycler_backwards", "counter")]
    assert last.pop("all") == approx((sum(last.values()) + sum(apart)) / 10)
    subgroups = {row["opponent"]: row["reward"] for row in summary["subgroups"] if row["episode"] == 2}
    assert subgroups == approx({"others": sum(last.values()) / 6, "apart": sum(apart) / 4})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--agent", "randm"], "Did you mean 'random'?"),
        (["--agent", "."], "not a checkpoint"),
        (["--agent", "random", "--trials", "0"], "evaluate.trials"),
        (["--agent", "random", "--params", "gone.yaml"], "cannot read gone.yaml"),
    ],
)
def test_eval_refuses_bad_arguments(arguments, message):
    assert message in run("", *arguments, status=2)


def test_the_papers_figure_is_printed_only_under_its_protocol_and_for_its_pool():
    def printed(**sections):
        write_params(env={"name": "kuhn_poker"}, **sections)
        return command("eval", "--agent", "random", "--trials", 8)

    papers, usual = printed(trial=PAPERS_PROTOCOL), printed()
    assert all(text in papers for text in ("Pass@3", "0.656", "0.508", "0.583 of the deals"))
    assert "0.656" not in printed(trial=PAPERS_PROTOCOL, population={"train": [{"name": "aggressive"}]})
    assert "Pass@3" not in usual
    assert all(text in usual for text in ("best without memory +0.12", "random 0.458"))


def test_ten_episodes_are_reported_by_seat():
    write_params(evaluate={"episodes": 10, "trials": 4})
    summary = json.loads(command("eval", "--agent", "cycler", "--controls", "--json"))
    assert {(row["seat"], row["episode"]) for row in summary["by_seat"]} == {(s, n) for s in (0, 1) for n in range(10)}
    assert list(summary["controls"]) == ["random"]
