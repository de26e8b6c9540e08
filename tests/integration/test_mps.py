"""Apple's GPU."""

import pytest
import torch
from pytest import approx
from support import PlainRun, make_experiment

from mage_pipeline.errors import InputError

pytestmark = pytest.mark.usefixtures("in_tmp_path")
HAS_MPS = torch.backends.mps.is_available()


@pytest.mark.skipif(not HAS_MPS, reason="there is no Apple GPU")
@pytest.mark.parametrize("style", ["direct", "reasoning"])
def test_an_iteration_gives_what_it_does_on_the_cpu(style):
    experiments = {
        device: make_experiment(model={"device": device}, rollout={"style": style}) for device in ("cpu", "mps")
    }
    cpu, mps = (PlainRun(experiment, device).train().metrics for device, experiment in experiments.items())
    assert mps["sampler_mismatch"] < 1e-3
    assert [mps[name] for name in ("entropy", "grad_norm")] == approx([cpu["entropy"], cpu["grad_norm"]], rel=0.01)


@pytest.mark.skipif(HAS_MPS, reason="there is an Apple GPU")
def test_it_is_refused_on_another_machine():
    with pytest.raises(InputError, match="mps needs a Mac"):
        PlainRun(make_experiment(model={"device": "mps"}))
