"""What the report derives from an agent's notes."""

import pytest
from pytest import approx
from support import THROWS, alone, make_setup, play, puppet_player

from mage_pipeline.evaluation.notes import describe_notes, true_share
from mage_pipeline.training.metrics import rollout_metrics

POOL = {"train": [{"name": "rock_100", "weight": 3}, {"name": "paper_100"}], "heldout": []}


def played(write, **rollout):
    """It throws scissors first, and then what beats the first throw that its note names."""

    def say(prompt):
        if not prompt.endswith("I play"):
            return write(prompt.partition("they played ")[2].partition(".")[0])
        named = [throw for throw in THROWS if throw in prompt.partition("Note:")[2]]
        return f" {THROWS[(THROWS.index(named[0]) + 1) % 3]}" if named else " scissors"

    setup = make_setup(trial={"episodes": 2}, population=POOL, rollout={"groups": 8, "max_reply_tokens": 32, **rollout})
    return setup, play(setup, puppet_player(setup, say)).trials


def test_each_note_is_told_with_whom_it_is_about_and_what_follows():
    _, trials = played(lambda theirs: f" {theirs}.")
    notes = describe_notes(trials)
    assert (notes["written"], notes["distinct"], notes["true_share"]) == (32, 2, 1)
    rock, paper = notes["commonest"]
    assert rock["share"] == approx(sum(trial.matchup.opponent == "rock_100" for trial in trials) / 32)
    assert rock["note"].endswith(" rock.")
    assert (rock["opponents"], rock["facts"], paper["opponents"]) == ({"rock_100": 1}, {"rock.": 1}, {"paper_100": 1})
    assert rock["before"] == {"reward": -1, "actions": {"scissors": 1}, "metrics": {}}
    assert rock["after"] == {"reward": 1, "actions": {"paper": 1}, "metrics": {}}


@pytest.mark.parametrize(("ending", "is_true"), [(" {}, I think!", True), (" {}ets.", False), (" scissors.", False)])
def test_a_note_is_true_if_it_holds_the_fact_as_whole_words(ending, is_true):
    setup, trials = played(lambda theirs: ending.format(theirs.upper()))
    assert rollout_metrics(alone(setup), trials)["notes/true_share"] == is_true


def test_a_form_counts_once_and_meaningless_words_are_neither_true_nor_false():
    _, trials = played(lambda theirs: f" {theirs}.", note_form={"First": THROWS, "Second": THROWS})
    assert (describe_notes(trials)["written"], true_share(trials)) == (32, 1)
    _, trials = played(lambda theirs: " rock.", note_form="words")
    assert true_share(trials) is None


def test_an_agent_without_notes_has_nothing_to_describe():
    setup = make_setup(trial={"memory": "history"})
    trials = play(setup, puppet_player(setup, lambda prompt: " rock")).trials
    assert describe_notes(trials) is None
    assert "notes/true_share" not in rollout_metrics(alone(setup), trials)
