from unittest.mock import Mock

import pytest
import torch

from mage_pipeline.config import Settings
from mage_pipeline.engines import auto
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.storage.checkpoint import Checkpoint, ModelSource, Weights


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
def test_auto_picks_vllm_on_a_gpu_or_says_how_to_get_it(monkeypatch, gpu, installed, sections, engine):
    monkeypatch.setattr(auto, "warn_once", warn := Mock())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(auto, "find_spec", lambda _: installed)
    settings = resolve(Settings().changed(**sections)).settings
    assert auto.choose_engine(settings, ModelSource(settings.model.name, "any")) == engine
    assert ("install" in str(warn.call_args)) == (not installed)


def test_two_whole_models_on_one_engine_take_whole_batches_and_two_adapters_need_not(monkeypatch, tmp_path):
    monkeypatch.setattr(auto, "start_engine", lambda *_: Mock(streams=True))
    engine, model = auto.AutoEngine(Settings()), ModelSource("base", "1")
    (whole := Checkpoint(tmp_path / "whole")).whole_model.mkdir(parents=True)
    for checkpoints, streams in (([None, whole], False), ([whole], True), ([None, Checkpoint(tmp_path)], True)):
        engine.reset()
        for checkpoint in checkpoints:
            engine.load(Weights(model, checkpoint), 64)
        assert engine.streams == streams
