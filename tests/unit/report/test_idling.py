import pytest
from support import make_setup, play, puppet_player

from mage_pipeline.report.progress import why_idle


@pytest.mark.parametrize(
    ("reply", "rollout", "reason"),
    [
        ("Hm", {}, "no reply was a valid action. The model does not keep to the format"),
        ("Hm " * 99, {}, "no reply was a valid action. The replies were cut off"),
        ("Hm", {"max_prompt_tokens": 2}, "no reply was a valid action. The prompts did not fit"),
        ("<action>rock</action>", {}, "every advantage was 0. The trials of each group played alike"),
    ],
)
def test_an_idle_iteration_gets_its_likely_cause(reply, rollout, reason):
    setup = make_setup(trial={"episodes": 1}, rollout={"style": "reasoning", "max_reply_tokens": 40} | rollout)
    steps = play(setup, puppet_player(setup, lambda _: reply)).steps
    assert why_idle(steps, setup.settings).startswith(reason)
