from random import Random

import pytest

from mage_pipeline.report.diagnosis import diagnose, reply_faults, verdict


def history(last, first=lambda done: 0, entropy=lambda done: 1, game="", seed=0, scale=1):
    """Sixty noisy iterations. Each function gives a metric from the share of them that is done."""
    rng = Random(seed)
    return [
        {"entropy": entropy(n / 60)}
        | {f"reward/{game}all/episode_{e}": scale * rng.gauss(own(n / 60), 0.05) for e, own in enumerate((first, last))}
        for n in range(60)
    ]


def rising(done):
    return min(1, 2 * done)


@pytest.mark.parametrize("scale", [0.001, 1000])
def test_a_run_that_learns_is_never_warned(scale):
    for seed in range(10):
        run = history(rising, seed=seed, scale=scale)
        assert not any(diagnose(run[:done], is_late=done > 45) for done in range(1, 61))


@pytest.mark.parametrize(
    ("run", "name", "cure"),
    [
        (history(rising, first=lambda done: 1.1 * rising(done)), "flat", "raise train.horizon"),
        (history(lambda done: rising(done) * (done < 0.8) + 0.2), "fall", "Lower train.learning_rate"),
        (history(rising, entropy=lambda done: 1 + 2 * done), "entropy", "Lower train.entropy"),
        (history(lambda done: -0.1, game="doors/"), "flat in doors", "trial.memory"),
    ],
)
def test_each_symptom_comes_with_its_cure(run, name, cure):
    [(found, text)] = diagnose(run, is_late=True).items()
    assert found == name
    assert cure in text


def test_a_small_gain_in_a_long_noisy_run_raises_no_alarm():
    for rng in map(Random, range(5)):
        run = [{f"reward/all/episode_{e}": rng.gauss(0.1 + 0.15 * e, 0.12) for e in (0, 1)} for _ in range(300)]
        assert not any(diagnose(run[:done], is_late=done >= 225) for done in range(20, 301, 3))


def test_an_agent_is_given_time_to_adapt():
    assert not diagnose(history(lambda done: -0.1), is_late=False)


def test_forfeits_are_blamed_on_the_format_unless_the_moves_were_valid():
    faults = reply_faults({"forfeit_share": 0.98, "cut_off_share": 0.9})
    assert [*faults] == ["forfeit_share", "cut_off_share"]
    assert faults["forfeit_share"].startswith("98% of the episodes were forfeited for lack of a valid move.")
    assert not reply_faults({"forfeit_share": 0.98})


def test_the_verdict_says_whether_it_learns():
    assert verdict(history(rising))[1] == []
    assert verdict(history(rising))[0].startswith("It learns: over training, the last episode's reward went from +0.1")
    sentence, [symptom] = verdict(history(lambda done: -done / 5))
    assert sentence.startswith("RL has brought no clear gain")
    assert symptom.startswith("The last episode")
    assert "too early" in verdict(history(rising)[:5])[0]
