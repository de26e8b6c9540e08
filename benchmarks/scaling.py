"""How time and the learner's memory grow with the batch."""

from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from multiprocessing import get_context
from typing import Any

import psutil
import torch

from benchmarks.timing import fresh_policy, iterate, kuhn, learn
from mage_pipeline.config import Settings
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.core.types import Step
from mage_pipeline.experiment.loading import resolve

_PACK = 768


def measure(model: ModelConfig) -> dict[str, Any]:
    settings = kuhn(model).settings.changed(train={"pack_tokens": _PACK})
    small, large = (iterate(kuhn(model, groups=groups), fresh_policy(settings)) for groups in (16, 160))
    wider = settings.changed(train={"pack_tokens": 4 * _PACK})
    memory = {
        "128_trials": _update_gigabytes_apart(settings, small.steps),
        "1280_trials": _update_gigabytes_apart(settings, large.steps),
        "1280_trials_4x_pack": _update_gigabytes_apart(wider, large.steps),
    }
    return {
        "time_at_10x": large.seconds / small.seconds,
        "time_at_10x_unshared": _unshared_seconds(160) / _unshared_seconds(16),
        "memory_at_10x": memory["1280_trials"] / memory["128_trials"],
        "memory_at_4x_pack": memory["1280_trials_4x_pack"] / memory["1280_trials"],
        "memory_detail": memory,
    }


def _unshared_seconds(groups: int) -> float:
    """Time an iteration of tic-tac-toe, whose trials share little, on a tiny model that hides no bookkeeping."""
    settings = Settings().changed(
        model={"name": "tiny-llama"},
        env={"name": "tic_tac_toe"},
        trial={"memory": "history"},
        rollout={"groups": groups},
    )
    return iterate(resolve(settings), fresh_policy(settings)).seconds


def _update_gigabytes_apart(settings: Settings, steps: Sequence[Step]) -> float:
    """Measure an update in a new process, which has no freed memory to use again."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_update_gigabytes, settings, steps).result()


def _update_gigabytes(settings: Settings, steps: Sequence[Step]) -> float:
    """An update's peak memory, above what the model and the steps take."""
    policy, process = fresh_policy(settings), psutil.Process()
    on_gpu = policy.device.type == "cuda"
    before = peak = torch.cuda.memory_allocated() if on_gpu else process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        learning = pool.submit(learn, settings, policy, steps)
        while wait([learning], timeout=0.01).not_done:
            peak = max(peak, process.memory_info().rss)
        learning.result()
    return ((torch.cuda.max_memory_allocated() if on_gpu else peak) - before) / 1e9
