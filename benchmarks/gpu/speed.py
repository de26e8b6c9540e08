"""Sampling and the update with LoRA, beside stock transformers and peft on padded rows.

Both sides warm up on a small part first. In the update, both recompute their layers, and take one optimiser step.
The stock side pads each trial's four rows to the longest of them, and makes no logits for prompts.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.agreement import weighted, with_lora
from benchmarks.gpu.workload import (
    Row,
    Workload,
    advantages,
    random_model,
    random_policy,
    row_logprobs,
    trial_steps,
    turn_requests,
)
from benchmarks.matmul import peak_rate, useful_flops
from benchmarks.timing import seconds
from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.core.learner import Learner
from mage_pipeline.core.types import Step
from mage_pipeline.engines import Request, Sampling
from mage_pipeline.engines.transformers_engine import TransformersEngine

_ROWS = 4


def time_update(workload: Workload) -> Iterator[Row]:
    steps = trial_steps(workload.update_trials, workload.prompt_tokens, workload.reply_tokens)
    policy = random_policy(workload.large, workload.device)
    learner = Learner(policy, TrainConfig(minibatches=1, gradient_checkpointing=True), [weighted])
    with profile(activities=[ProfilerActivity.CPU]) as calls:
        learner.update(steps[:_ROWS])
    names = " ".join(event.key for event in calls.key_averages())
    kernels = {*re.findall(r"aten::_scaled_dot_product_(?:attention_)?([a-z]+)", names)}
    yield Row("update: attention kernels", ", ".join(sorted(kernels)))
    ours, memory = _measure(partial(learner.update, steps), "update", workload)
    yield from (Row("update: seconds", ours), memory)
    tokens = sum(len(step.reply_ids) for step in steps)
    flops = sum(useful_flops(policy, steps, None)) + 4 * tokens * policy.head.numel()
    rate = peak_rate(policy, 8192 if workload.device == "cuda" else 128)
    yield Row("one large matrix product: teraflops", rate / 1e12)
    yield _target("update: share of that rate", flops / ours / rate, 0.35, workload)
    del policy, learner
    try:
        stock, memory = _stock_update(workload, steps)
    except torch.OutOfMemoryError:
        yield Row("stock update", "out of memory", verdict="skipped")
        return
    yield from (Row("stock update: seconds", stock), memory)
    yield _target("update: times as fast as the stock one", stock / ours, 3, workload)


def time_sampling(workload: Workload) -> Iterator[Row]:
    requests = turn_requests(workload.sampled_trials, workload.prompt_tokens, workload.sampled_tokens)
    few, tokens = turn_requests(2, 8, 2), len(requests) * workload.sampled_tokens
    engine = TransformersEngine(random_policy(workload.large, workload.device), None, None)
    engine.generate(few, Sampling())
    ours, memory = _measure(partial(engine.generate, requests, Sampling()), "sampling", workload)
    yield from (Row("sampling: tokens a second", tokens / ours), memory)
    del engine
    model = with_lora(random_model(workload.large, workload.device)).eval()
    _generate(model, few)
    try:
        stock, memory = _measure(partial(_generate, model, requests), "stock sampling", workload)
    except torch.OutOfMemoryError:
        yield Row("stock sampling", "out of memory", verdict="skipped")
        return
    yield from (Row("stock sampling: tokens a second", tokens / stock), memory)


def _measure(work: Callable[[], object], name: str, workload: Workload) -> tuple[float, Row]:
    """The seconds that it takes, and a row with its peak memory, which includes the model."""
    if workload.device != "cuda":
        return seconds(work), Row(f"{name}: peak GB", "no GPU", verdict="skipped")
    torch.cuda.reset_peak_memory_stats()
    return seconds(work), Row(f"{name}: peak GB", torch.cuda.max_memory_allocated() / 1e9)


def _target(name: str, value: float, least: float, workload: Workload) -> Row:
    """A slow machine is no broken one, so a miss fails nothing."""
    if workload.device != "cuda":
        return Row(name, value)
    return Row(name, value, f"at least {least}", "met" if value >= least else "missed")


def _stock_update(workload: Workload, steps: Sequence[Step]) -> tuple[float, Row]:
    model = with_lora(random_model(workload.large, workload.device)).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    _update_on_rows(model, optimizer, steps[:_ROWS])
    return _measure(partial(_update_on_rows, model, optimizer, steps), "stock update", workload)


def _update_on_rows(model: Any, optimizer: torch.optim.Optimizer, steps: Sequence[Step]) -> None:
    tokens = sum(len(step.reply_ids) for step in steps)
    for start in range(0, len(steps), _ROWS):
        rows = steps[start : start + _ROWS]
        loss = -(advantages(rows, model.device) * row_logprobs(model, rows)).sum() / tokens
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _generate(model: Any, requests: Sequence[Request]) -> None:
    ids = torch.tensor([request.prompt for request in requests], device=model.device)
    model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, max_new_tokens=requests[0].max_tokens
    )
