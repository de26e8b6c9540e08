import pytest
from support import (
    TOKENIZER,
    make_experiment,
    make_policy,
    policy_player,
)

from mage_pipeline.training.imitation import make_lessons, warm_up


@pytest.mark.parametrize("style", ["direct", "reasoning"])
def test_warm_up_lessons_are_true_notes_that_the_reader_accepts(style):
    experiment = make_experiment(rollout={"style": style}, warmup={"trials": 5})
    student = policy_player(experiment, make_policy())
    lessons = make_lessons(experiment, student, step=0)
    assert len(lessons) == 10
    for lesson in lessons:
        prompt = TOKENIZER.decode(lesson.prompt_ids)
        throw = prompt.rpartition("they played ")[2].partition(".")[0]
        assert (
            student.style.read("reflect", prompt, TOKENIZER.decode(lesson.reply_ids))
            == f"Note: they like to play {throw}."
        )


def test_the_warm_up_learns_its_notes():
    experiment = make_experiment(warmup={"steps": 30, "learning_rate": 1e-2})
    losses = list(warm_up(experiment, experiment.spec, make_policy()))
    assert losses[-1] < losses[0] / 3
