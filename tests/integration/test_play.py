import pytest
from support import command, write_params

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_a_trained_checkpoint_punishes_a_habit(tiny_run):
    write_params(trial={"memory": "history"})
    assert "-1 -1. You played" in command(
        "play", "--against", tiny_run / "train/checkpoint", "--seed", 0, typed="rock\n" * 3
    )
