"""A-MEM, on the real sentence model."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from support import PlainRun, make_experiment, make_setup, puppet_player, trials_of, write_params

from flows.train import train
from mage_pipeline.core.types import Episode
from mage_pipeline.errors import InputError
from mage_pipeline.extensions import amem
from mage_pipeline.extensions.amem import LinkedNote, LinkedNotes

pytestmark = pytest.mark.extra
AMEM = {"kind": "amem", "size": 20, "shown": 1}
NOTES = [
    LinkedNote(0, "The stock market fell sharply."),
    LinkedNote(1, "A puppy chased the ball.", links=[0]),
    LinkedNote(2, "They threw scissors.", context="They cut."),
]


def test_reading_goes_by_meaning_and_follows_links():
    (store := LinkedNotes(make_setup(bank=AMEM).spec)).notes = NOTES
    search = store.index()
    assert [*search("dog playing fetch")] == [NOTES[1].content, NOTES[0].content]
    assert [*search("shares lose value")] == [NOTES[0].content]


def grown(size):
    def say(prompt):
        old = re.search(r"older one:\n(.*)", prompt)
        verdict = " yes." if old and "scissors" in old[1] else " no."
        fields = {"Keywords:": " throw.", "Tags:": " game.", "Context:": " revised." if old else " new."}
        return " rock" if prompt.endswith("I play") else fields.get(prompt.split()[-1], verdict)

    rollout = {"max_reply_tokens": 16}
    setup = make_setup(bank=AMEM, rollout=rollout)
    recaps = ["I won.", "I won.", NOTES[0].content]
    episodes = [Episode(0, trial, "o", 0, 0, 1, True, recap, "", [], []) for trial, recap in enumerate(recaps)]
    (store := LinkedNotes(setup.spec, size, puppet_player(setup, say))).notes = NOTES
    store.learn(trials_of(setup, episodes))
    return store.notes


def test_a_new_episode_is_described_linked_and_may_have_an_older_note_rewritten():
    rewritten = replace(NOTES[2], tags="game.", context="revised.")
    expected = [*NOTES[:2], rewritten, LinkedNote(3, "I won.", "throw.", "game.", "new.", [2])]
    assert grown(size=20) == [replace(note, links=[*note.links]) for note in expected]


def test_the_oldest_notes_give_way_with_the_links_to_them():
    assert [(note.number, note.links) for note in grown(size=3)] == [(1, []), (2, []), (3, [2])]


@pytest.mark.usefixtures("connected")
def test_frozen_weights_gather_notes_in_the_checkpoint_and_are_shown_them():
    sections = {"bank": AMEM, "trial": {"memory": "history"}, "train": {"learning_rate": 0, "iterations": 2}}
    write_params(**sections)
    train()
    run = PlainRun(make_experiment(**sections)).train(2)
    notes = amem.NOTES.load(Path("outputs/train/checkpoint"))
    assert notes == amem.NOTES.load(run.checkpoint.folder)
    assert {note.content for note in notes} >= {row.recap for row in run.played.episodes}
    assert all("Once before: I played" in step.prompt for step in run.played.steps)


def test_an_embedder_that_is_not_there_is_named(tmp_path):
    (store := LinkedNotes(make_setup(bank=AMEM | {"embedder": str(tmp_path)}).spec)).notes = NOTES
    with pytest.raises(InputError, match=r"bank\.embedder: .* cannot be loaded"):
        store.index()
