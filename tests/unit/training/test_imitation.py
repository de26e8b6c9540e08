import json
from pathlib import Path

import pytest
from support import (
    SMALL,
    TOKENIZER,
    PlainRun,
    command,
    evaluated,
    make_experiment,
    make_policy,
    make_setup,
    policy_player,
    taught_in,
    write_params,
)

from mage_pipeline.core.learner import Learner
from mage_pipeline.errors import InputError
from mage_pipeline.log import warn_once
from mage_pipeline.pipeline.fingerprint import fingerprint
from mage_pipeline.prompts.styles import Prompt, Reasoning
from mage_pipeline.training.warmup import demonstrated, warm_up

pytestmark = pytest.mark.usefixtures("in_tmp_path")
HISTORY = {"memory": "history"}
ROCK = {"train": [{"name": "rock_100"}], "heldout": []}


def taught(**sections):
    return taught_in(make_experiment(**sections))


def shown(*lines, **sections):
    """The examples of a file with those lines, as one list."""
    if lines:
        Path("shown.jsonl").write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
    experiment = make_experiment(warmup={"demonstrations": "shown.jsonl"}, **sections)
    return [
        step
        for steps in demonstrated(experiment.setup(), policy_player(experiment.setup(), make_policy()))
        for step in steps
    ]


@pytest.mark.parametrize("style", ["direct", "reasoning"])
def test_the_facts_are_true_notes_that_the_reader_accepts(style):
    experiment = make_experiment(rollout={"style": style}, warmup={"trials": 5})
    student = policy_player(experiment.setup(), make_policy())
    examples = taught_in(experiment)
    assert len(examples) == 10
    for example in examples:
        prompt = TOKENIZER.decode(example.prompt_ids)
        throw = prompt.rpartition("they played ")[2].partition(".")[0]
        assert (
            student.style.read("reflect", prompt, TOKENIZER.decode(example.reply_ids))
            == f"Note: they like to play {throw}."
        )


def test_random_facts_have_the_form_of_true_ones_and_tell_nothing():
    pool = {"train": [{"name": "rock_85"}], "heldout": []}
    pairs = [
        (example.prompt.rpartition("they played ")[2].partition(".")[0], example.answer)
        for example in taught(warmup={"facts": "random", "trials": 300}, population=pool)
    ]
    for throw in ("rock", "paper", "scissors"):
        notes = [note for thrown, note in pairs if thrown == "rock"]
        assert notes.count(f"Note: they like to play {throw}.") / len(notes) == pytest.approx(1 / 3, abs=0.07)


def test_an_example_closes_the_thinking_that_a_chat_format_opens():
    style, prompt = Reasoning(make_setup(rollout={"style": "reasoning"}).spec, TOKENIZER), "Your turn.<think>\n"
    reply = TOKENIZER.decode(style.write("play", Prompt(prompt), "rock", "<think>Hm.</think>"))
    assert reply == "Hm.\n</think>\n<action>rock</action>"
    assert style.read("play", prompt, reply) == "rock"


def test_the_warm_up_learns_its_notes():
    experiment = make_experiment(warmup={"steps": 30, "learning_rate": 1e-2})
    losses = list(warm_up(experiment, {}, make_policy()))
    assert losses[-1] < losses[0] / 3


@pytest.mark.parametrize(("played_by", "throws"), [("teacher", 1), ("student", 3), ("random", 3)])
def test_the_teachers_action_is_taught_whoever_plays(played_by, throws):
    examples = taught(trial=HISTORY, population=ROCK, warmup={"teacher": "best_response", "played_by": played_by})
    assert len(examples) == 64 * 3
    assert {example.reply for example in examples} == {" paper"}
    assert all(example.reply_ids in example.choices for example in examples)
    assert len({example.prompt for example in examples if example.episode == 1}) == throws


def test_the_exact_teacher_knows_the_opponent_and_the_prompt_does_not():
    pool = {"train": [{"name": name} for name in ("rock_85", "paper_85", "counter")], "heldout": []}
    examples = taught(trial=HISTORY, population=pool, warmup={"teacher": "best_response"})
    first = [example for example in examples if example.episode == 0]
    assert len({example.prompt for example in first}) == 1
    assert {(example.opponent, example.answer) for example in first if example.opponent != "counter"} == {
        ("rock_85", "paper"),
        ("paper_85", "scissors"),
    }
    assert {example.reward for example in examples if example.opponent == "counter" and example.episode} == {1}


def test_the_exact_teacher_bluffs_a_player_who_folds_and_never_sees_its_card():
    pool = {"train": [{"name": "conservative"}], "heldout": []}
    examples = taught(
        env={"name": "kuhn_poker"}, trial={"memory": "none", "seats": [0]}, population=pool,
        warmup={"teacher": "best_response"},
    )  # fmt: skip
    assert {example.answer for example in examples if example.anchor == "I have the Jack."} == {"bet"}


def test_an_agent_learns_from_a_scripted_teacher_without_any_rl():
    warmup = {"teacher": "paper_100", "steps": 5, "trials": 2, "learning_rate": 0.01}
    experiment = make_experiment(model={"name": "scratch"}, trial=HISTORY, population=ROCK, warmup=warmup)
    summary = evaluated(experiment, PlainRun(experiment).checkpoint)
    assert summary["results"][-1]["reward"] > 0.9


def test_a_guest_that_teaches_is_an_input_of_training():
    def frozen(p):
        guests = [{"name": "coach", "kind": "biased", "options": {"p": p}}, {"name": "other", "kind": "random"}]
        return fingerprint(make_experiment(population={"guests": guests}, warmup={"teacher": "Coach"}), "train").params

    assert frozen(0.5) != frozen(0.6)
    assert make_setup(**frozen(0.5)).teacher.p == 0.5


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"warmup": {"teacher": "rok_85"}}, "warmup.teacher: no player is called 'rok_85'"),
        ({"warmup": {"teacher": "counter"}}, "'counter', which is held out"),
        ({"warmup": {"teacher": "best_response"}, "env": {"name": "tic_tac_toe"}}, "too large"),
    ],
)
def test_a_teacher_that_cannot_serve_is_refused(sections, message):
    with pytest.raises(InputError, match=message):
        make_experiment(**sections)


def test_a_demonstration_becomes_the_prompts_of_the_run():
    episodes = [
        {"moves": ["Rock", "paper."], "note": "Note: they like to play anything."},
        ["rock", "rock"],
        ["paper"] * 2,
    ]
    examples = shown({"seat": 1, "episodes": episodes})
    assert [example.reply for example in examples] == [" paper", " anything.", " rock", " rock.", " paper"]
    assert examples[-1].prompt.splitlines()[1:] == [
        "Note: they like to play anything.",
        "Note: they like to play rock.",
        "I play",
    ]
    reasoned = shown(trial=HISTORY, rollout={"style": "reasoning"})
    assert [example.reply for example in reasoned] == [
        f"<action>{throw}</action>" for throw in ("paper", "rock", "paper")
    ]
    assert "I played paper, they played rock." in reasoned[1].prompt


def test_a_file_from_windows_gives_the_same_examples():
    line = json.dumps({"episodes": [["paper", "rock"]]})
    clean = shown(line, line)
    Path("shown.jsonl").write_bytes(f"{line} \r\n\r\n{line}\r\n".encode("utf-8-sig"))
    assert shown() == clean != []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"episodes": [', "one whole JSON object"),
        ("[" * 100_000, "one whole JSON object"),
        ('[["paper", "rock"]]', "one JSON object"),
        ({"episode": []}, "Did you mean 'episodes'"),
        ({"episodes": [["lizard", "rock"]]}, "'lizard' is not a legal move: rock | paper"),
        ({"episodes": [["rock", "rock"], ["rock"]]}, "episode 2 has too few moves"),
        ({"episodes": [["rock", "rock", "paper"]]}, "episode 1 is over before the move 'paper'"),
        ({"episodes": [["rock", "rock"]], "game": "doors"}, "it is of doors"),
        ({"episodes": [["rock", "rock"]], "seat": 2}, "no seat 2"),
        ({"episodes": [["rock", "rock"]], "opponent": "counter"}, "held out"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_refused_with_its_number(line, message):
    with pytest.raises(InputError, match=r"warmup.demonstrations: shown.jsonl, line 3: ") as refusal:
        shown({"episodes": [["paper", "rock"]]}, "", line)
    assert message in str(refusal.value)


def test_what_play_records_is_taught_as_it_was_seen():
    game = {"env": {"name": "kuhn_poker"}, "trial": HISTORY}
    write_params(SMALL, **game)
    screens = [
        command("play", "--record", "shown.jsonl", "--seat", seat, "--seed", seat, typed="check\nfold\n" * 9)
        for seat in (0, 1)
    ]
    examples = shown(**game)
    assert {example.answer for example in examples} <= {"check", "fold"}
    for seat, screen in enumerate(screens):
        seen = [line.rpartition("): ")[2] for line in screen.splitlines() if not line.endswith((" 1.", " 2."))]
        assert [example.anchor for example in examples if example.seat == seat] == [
            line for line in seen if "I have" in line
        ]


def test_play_records_nothing_held_out_and_spoils_no_file():
    write_params()
    assert "held out" in command("play", "--record", "shown.jsonl", "--against", "counter", status=2)
    assert "params.yaml, line 1" in command("play", "--record", "params.yaml", status=2)
    assert "cannot write" in command("play", "--record", "missing/shown.jsonl", status=2)
    assert [file.name for file in Path().iterdir()] == ["params.yaml"]


def test_only_a_change_to_the_demonstrations_trains_again():
    def digests(text):
        Path("shown.jsonl").write_text(text)
        return fingerprint(make_experiment(warmup={"demonstrations": "shown.jsonl"}), "train").digests

    first = digests('{"episodes": [["rock", "rock"]]}')
    assert first == digests('\n{"episodes":[["rock","rock"]]}\n') != digests('{"episodes": [["paper", "rock"]]}')


def test_minibatches_replays_and_decay_set_the_optimisers_steps(monkeypatch):
    rates, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda self: rates.append(self.optimizer.param_groups[0]["lr"]) or step(self))
    warmup = {"steps": 4, "trials": 6, "minibatches": 3, "replays": 1, "decay": True, "learning_rate": 0.02}
    experiment = make_experiment(warmup=warmup)
    losses = list(warm_up(experiment, {}, make_policy()))
    assert rates == pytest.approx([rate for rate in (0.02, 0.015, 0.01, 0.005) for _ in range(6)])
    assert losses[-1] < losses[0] / 1.5


def test_an_example_that_does_not_fit_is_refused_in_a_demonstration_and_warned_of_from_a_teacher(capsys):
    long = {
        "env": {"name": "prisoners_dilemma", "options": {"rounds": 40}},
        "population": {"heldout": []},
        "trial": {"episodes": 1},
        "rollout": {"max_prompt_tokens": 100},
    }
    with pytest.raises(InputError, match=r"line 1: \d+ of its moves .* Raise rollout\.max_prompt_tokens"):
        shown({"episodes": [["defect", "cooperate"] * 40]}, **long)
    warn_once.cache_clear()
    assert 0 < len(taught(**long, warmup={"teacher": "random", "trials": 1})) < 40
    assert capsys.readouterr().err.count("examples are left out") == 1
