import pytest
import torch

from mage_pipeline.config import Settings
from mage_pipeline.engines import auto
from mage_pipeline.rollout.experiment import resolve
from mage_pipeline.storage.checkpoint import ModelSource


@pytest.mark.parametrize(
    ("gpu", "installed", "sections", "engine"),
    [
        (True, True, {}, "vllm"),
        (True, False, {}, "transformers"),
        (False, True, {}, "transformers"),
        (True, True, {"model": {"dtype": "float32"}}, "transformers"),
        (True, True, {"model": {"name": "tiny-llama"}}, "transformers"),
        (True, True, {"vllm": {"urls": ["http://127.0.0.1:1"]}}, "server"),
    ],
)
def test_auto_picks_vllm_on_a_gpu(monkeypatch, gpu, installed, sections, engine):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(auto, "find_spec", lambda _: installed)
    settings = resolve(Settings().changed(**sections)).settings
    assert auto.choose_engine(settings, ModelSource(settings.model.name, "any")) == engine
