import pytest
import torch

from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.errors import InputError
from mage_pipeline.models.loading import choose_device


@pytest.mark.parametrize(("device", "gpus"), [("cuda", 0), ("auto", 1)])
def test_a_gpu_that_does_not_start_stops_the_run_with_the_reason(monkeypatch, device, gpus):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old.")

    for name, value in {"is_available": lambda: False, "device_count": lambda: gpus, "init": init}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    with pytest.raises(InputError, match=r"model\.device: CUDA does not start: The NVIDIA driver .* too old"):
        choose_device(ModelConfig(device=device))
    assert choose_device(ModelConfig(device="cpu")) == "cpu"
