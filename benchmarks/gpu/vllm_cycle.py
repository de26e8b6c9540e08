"""vLLM as training uses it: it samples with an adapter, sleeps, and wakes with the next."""

from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.gpu.agreement import mean_gap, sample
from benchmarks.gpu.workload import SAMPLER_GAP, Row, Workload, at_least, at_most, random_model, random_policy, shake
from mage_pipeline.config import Settings
from mage_pipeline.engines.vllm_engine import VllmEngine
from mage_pipeline.models.source import pin_model
from mage_pipeline.storage.checkpoint import Checkpoint, Weights

_ON_A_CPU = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 28}


def check(workload: Workload) -> Iterator[Row]:
    on_gpu = workload.device == "cuda"
    if not find_spec("vllm") or (not on_gpu and torch.version.cuda):
        yield Row("vLLM: sleep, wake and a change of adapter", f"no vLLM for {workload.device}", verdict="skipped")
        return
    policy = random_policy(workload.small, workload.device)
    with TemporaryDirectory() as folder:
        random_model(workload.small, workload.device).save_pretrained(base := Path(folder, "model"))
        policy.tokenizer.backend.save_pretrained(base)
        model = {"name": str(base), "device": workload.device, "dtype": "bfloat16"}
        vllm = {"gpu_memory": 0.5 if on_gpu else 0.2, "options": {} if on_gpu else _ON_A_CPU}
        settings = Settings().changed(model=model, vllm=vllm)
        with closing(VllmEngine(settings, source := pin_model(settings.model))) as engine:
            policy.save(first := Checkpoint(Path(folder, "first")))
            engine.load(Weights(source, first), 1024)
            before = sample(engine, workload)
            yield at_most("vLLM: mean gap to the learner", mean_gap(policy, before), SAMPLER_GAP)
            awake = _free_share() if on_gpu else 0
            engine.sleep()
            freed = "vLLM: share of the GPU's memory that sleep frees"
            yield at_least(freed, _free_share() - awake, 0.3) if on_gpu else Row(freed, "no GPU", verdict="skipped")
            shake(policy, seed=1)
            policy.save(second := Checkpoint(Path(folder, "second")))
            engine.load(Weights(source, second), 1024)
            # Old weights or an old prefix cache would leave it about as far off as the first adapter's replies are.
            limit = min(SAMPLER_GAP, mean_gap(policy, before) / 4)
            yield at_most(
                "vLLM: gap after waking with a new adapter", mean_gap(policy, sample(engine, workload)), limit
            )


def _free_share() -> float:
    free, total = torch.cuda.mem_get_info()
    return free / total
