"""Notes as a form, the cap on memory, and the bank."""

import re
from itertools import pairwise
from math import log

import pandas as pd
import pytest
from support import (
    TOKENIZER,
    credited_steps,
    make_policy,
    make_setup,
    play,
    policy_player,
    puppet_player,
)

from experiments.ablations import moves_only
from mage_pipeline.config import CreditConfig
from mage_pipeline.config.forms import REVIEW, WORDS
from mage_pipeline.config.params import with_overrides
from mage_pipeline.core.learner import Learner
from mage_pipeline.core.losses import entropy_bonus, uniform_pull
from mage_pipeline.credit import assign_credit
from mage_pipeline.envs.games.rps import RockPaperScissors
from mage_pipeline.errors import InputError
from mage_pipeline.extensions.bank import Bank, Case, known_text
from mage_pipeline.extensions.forms import WithForm
from mage_pipeline.prompts import PastEpisode, Situation


@pytest.mark.parametrize(("style", "replies"), [("direct", 4), ("reasoning", 5)])
def test_a_random_model_keeps_to_the_form_and_is_trained_on_exactly_what_it_wrote(style, replies):
    setup = make_setup(trial={"episodes": 2}, rollout={"note_form": True, "style": style, "temperature": 0.6})
    policy = make_policy()
    steps = credited_steps(setup, policy)
    for trial in range(12):
        note = [step for step in steps if (step.trial, step.phase) == (trial, "reflect")]
        assert len({step.anchor for step in note}) == len(note) == replies
        for step, (label, choices) in zip(note[-4:], REVIEW.items(), strict=True):
            assert step.prompt.endswith(f"\n{label}:")
            assert not choices or step.reply.strip(" .") in choices
        for step, following in pairwise(note):
            written = (*step.prompt_ids, *(token for token in step.reply_ids if token != TOKENIZER.end))
            assert following.prompt_ids[: len(written)] == written
        kept = [step.answer for step in note if step.answer][-1]
        assert re.match(r"Outcome: (won|drew|lost)\. .*Error: ", kept, re.DOTALL)
        assert kept in next(
            step.prompt for step in steps if (step.trial, step.episode, step.phase) == (trial, 1, "play")
        )
    metrics = Learner(policy, setup.settings.train).update(steps)
    assert metrics["sampler_mismatch"] < 1e-3
    assert metrics["tokens/trained"] == sum(len(step.reply_ids) for step in steps)


def test_thinking_that_is_cut_off_is_closed_before_the_form():
    def say(prompt):
        fields = {"Outcome:": " lost.", "Opponent:": " rock.", "Error:": " none.", "Plan:": " paper."}
        return fields.get(prompt.split()[-1], "<think>on and on and on and on")

    setup = make_setup(trial={"episodes": 2}, rollout={"note_form": True, "style": "reasoning"})
    last = [step for step in play(setup, puppet_player(setup, say)).steps if step.phase == "reflect"][-1]
    assert "Error: none | bad luck" in last.prompt
    assert "</think>\nOutcome: lost.\nOpponent: rock." in last.prompt
    assert last.answer == "Outcome: lost. Opponent: rock. Error: none. Plan: paper."


def test_a_form_with_no_room_overflows_without_ending_the_run():
    setup = make_setup(trial={"episodes": 2}, rollout={"note_form": True, "max_prompt_tokens": 45})
    notes = [step for step in play(setup, policy_player(setup, make_policy())).steps if step.phase == "reflect"]
    assert {step.status for step in notes if step.turn == 3} == {"overflow"}
    assert max(len(step.prompt_ids) + len(step.reply_ids) for step in notes if step.reply_ids) <= 49


def test_the_warm_up_is_refused_with_the_form():
    with pytest.raises(InputError, match=r"Set warmup\.facts to false"):
        make_setup(rollout={"note_form": True}, warmup={"steps": 1})


@pytest.mark.parametrize(
    ("stated", "form", "kept"),
    [
        ({}, "words", 1),
        ({"model.name": "tiny-llama", "trial.max_memories": None}, "words", None),
        ({"trial.memory": "both"}, "words", None),
        ({"warmup.teacher": "random", "warmup.facts": False}, "words", 1),
        ({"warmup.steps": 5}, False, None),
        ({"rollout.note_form": False}, False, None),
        ({"trial.memory": "history"}, False, None),
        ({"model.name": "some/pretrained"}, False, None),
        ({"model.name": "some/pretrained", "rollout.note_form": "Words"}, "words", 1),
    ],
)
def test_a_model_that_knows_no_language_and_is_taught_no_notes_writes_words(stated, form, kept):
    settings = with_overrides({"model": {"name": "scratch"}, "trial": {"memory": "reflection"}}, stated)
    assert (settings.rollout.note_form, settings.trial.max_memories) == (form, kept)


def test_each_form_replaces_the_last_which_its_writer_sees():
    setup = make_setup(trial={"episodes": 6}, rollout={"note_form": "words", "groups": 1, "group_size": 2})
    steps = [step for step in play(setup, policy_player(setup, make_policy())).steps if step.trial == 0]
    notes = {step.episode: step.answer for step in steps if step.phase == "reflect"}
    assert len({*notes.values()}) > 2
    pattern = " ".join(rf"{label}: (?:{'|'.join(words)})\." for label, words in WORDS.items())
    for step in steps:
        shown = notes.get(step.episode - (step.phase == "reflect"))
        assert re.findall(pattern, step.prompt) == ([shown] if shown else [])


@pytest.mark.parametrize(("form", "label"), [("words", "Throw"), (True, "Throw"), ({"Size": [1, 1.5]}, "Size")])
def test_a_params_files_fields_come_before_a_games_and_those_before_the_built_in(monkeypatch, form, label):
    monkeypatch.setattr(RockPaperScissors, "note_fields", {"Throw": ["1", "1.5"]})
    setup = make_setup(trial={"episodes": 2}, rollout={"note_form": form, "groups": 12})
    notes = {step.answer for step in play(setup, policy_player(setup, make_policy())).steps if step.phase == "reflect"}
    assert notes == {f"{label}: 1.", f"{label}: 1.5."}  # The first is also the start of the second.
    assert type(setup.spec).from_record(setup.spec.to_record()).fields == {label: ("1", "1.5")}


ONE_GROUP = {"group": 0, "opponent": "o", "episode": 1, "reward": 0}


@pytest.mark.parametrize("choices", [[(1,), (2,)], []], ids=["a choice", "a free note"])
def test_a_note_is_paid_for_being_likelier_after_its_own_episode_than_in_the_batch(choices):
    rows = [("a", 1.0), ("a", 0.5), ("b", 0.5), ("b", 0.5)]
    notes = [{"phase": "reflect", "answer": note, "logprobs": [log(p)], "choices": choices} for note, p in rows]
    others = [{**notes[0], "phase": "play"}, {**notes[0], "choices": [], "answer": "written once"}]
    steps = pd.DataFrame(notes + others).assign(trial=range(6), reply=[*"uvwxyz"], anchor="", **ONE_GROUP)
    paid = assign_credit(steps, CreditConfig(note_information=2))["advantage"] / log(2)
    assert paid.tolist() == pytest.approx([1.5, -0.5, -0.5, -0.5, 0, 0])
    assert assign_credit(steps[4:], CreditConfig(note_information=2))["advantage"].tolist() == [0, 0]


def test_a_field_is_not_paid_for_repeating_the_one_before():
    """The first is a toss of a coin. The second copies it in four trials, and is another toss in four."""
    words, chances = ["aa", "aa", "bb", "bb", "cc", "cd", "dc", "dd"], [1] * 4 + [0.5] * 4
    rows = [
        {"trial": trial, "anchor": str(field), "answer": note[: field + 1], "logprobs": [log(p)]}
        for trial, note in enumerate(words)
        for field, p in enumerate((0.25, chances[trial]))
    ]
    steps = pd.DataFrame(rows).assign(phase="reflect", choices=[[(1,), (2,)]] * 16, **ONE_GROUP)
    assert assign_credit(steps, CreditConfig(note_information=1))["advantage"].tolist() == pytest.approx([0] * 16)


def test_the_tuned_bonus_acts_on_moves_and_spares_the_words_of_a_note():
    setup, policy = make_setup(rollout={"note_form": "words"}), make_policy()
    steps = play(setup, WithForm(policy_player(setup, policy))).steps
    moved = {}
    for phase in ("play", "reflect"):
        learner = Learner(policy, setup.settings.train, [entropy_bonus, uniform_pull])
        metrics = learner.backward(learner.packs([step for step in steps if (step.episode, step.phase) == (1, phase)]))
        moved[phase] = metrics["loss"] != 0
    assert moved == {"play": True, "reflect": False}


def test_the_ablation_takes_the_credit_from_notes_alone():
    rows = [
        {"trial": n, "phase": phase, "reward": n * (phase == "play")} for n in (0, 1) for phase in ("reflect", "play")
    ]
    steps = pd.DataFrame(rows).assign(group=0, opponent="o", episode=1, anchor="")
    usual = assign_credit(steps, CreditConfig())["advantage"]
    assert usual.all()
    assert assign_credit(steps, CreditConfig(), function=moves_only)["advantage"].tolist() == [0, usual[1], 0, usual[3]]


def test_the_order_of_fields_is_an_input_of_the_run():
    one, other = (make_setup(rollout={"note_form": dict.fromkeys(labels)}).digests for labels in ("AB", "BA"))
    assert one != other


@pytest.mark.parametrize(
    ("form", "complaint"),
    [
        ("letters", "should be true, false, words, or labels"),
        (["a", "b"], "should be true, false, words, or labels"),
        ({}, "should have 1 to 16 labels"),
        ({"Plan:": None}, "'Plan:' cannot be a label"),
        ({"Throw": "rock, paper"}, "Throw should have a list of choices"),
        ({"Throw": ["rock", "rock "]}, "Throw should have at most 256 choices, all different"),
        ({"Throw": ["rock", ""]}, "Throw should have .* each of one line"),
    ],
)
def test_a_bad_form_is_refused(monkeypatch, form, complaint):
    with pytest.raises(InputError, match=f"^rollout.note_form: {complaint}"):
        make_setup(rollout={"note_form": form})
    if form and isinstance(form, dict):
        monkeypatch.setattr(RockPaperScissors, "note_fields", form)
        with pytest.raises(InputError, match=f"^env.name: its note_fields: {complaint}"):
            make_setup(rollout={"note_form": True})


def test_only_the_newest_notes_are_kept():
    setup = make_setup(trial={"episodes": 5, "max_memories": 2}, rollout={"groups": 1, "group_size": 2})
    numbers = iter(range(99))

    def say(prompt):
        return " rock" if prompt.endswith("I play") else f" {next(numbers) // 2}."

    steps = play(setup, puppet_player(setup, say)).steps
    shown = [re.findall(r"\d", step.prompt) for step in steps if (step.trial, step.phase) == (0, "play")]
    assert shown == [[], ["0"], ["0", "1"], ["1", "2"], ["2", "3"]]


def test_the_bank_recalls_the_most_similar_cases_and_among_equals_the_best():
    cases = [
        Case("They played rock.", "bad", -1),
        Case("They played rock.", "good", 1),
        Case("They played paper.", "near", 1),
        Case("I have the King.", "far", 9),
    ]

    def recalled(shown, memory=(), observation=""):
        (bank := Bank(shown)).cases = cases
        return [*bank.index()(known_text(memory, observation))]

    assert recalled(3, [PastEpisode(0, "They played rock.", "")]) == ["good", "bad", "near"]
    assert recalled(1, observation="I have the Jack.") == ["far"]


def test_cases_give_way_before_the_trials_own_memory():
    player = puppet_player(make_setup(rollout={"max_prompt_tokens": 30}), None)
    situation = Situation(1, (PastEpisode(0, "I won.", ""),), actions=("rock",), cases=("paper", "x" * 99))
    prompt = player.style.prompt("play", situation)
    assert prompt.text == "Rock, paper, scissors.\nOnce before: paper\nI won.\nI play"
