"""What the parts share: models with random weights, steps of the paper's shape, and a row of the table."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import log
from random import Random
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3Config

from mage_pipeline.config.sections import LoraConfig
from mage_pipeline.core.types import Step
from mage_pipeline.engines import Completion, Request
from mage_pipeline.models import tiny
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.tokenizer import Tokenizer, Tokens
from mage_pipeline.storage.checkpoint import ModelSource

LORA = LoraConfig(modules=("q_proj", "v_proj", "o_proj", "down_proj"))
SAMPLER_GAP = 0.05
"""Training warns of a larger mean gap in log-probability between the sampler and the learner."""

_WORDS, _GROUP = 256, 8


@dataclass(frozen=True)
class Row:
    name: str
    value: float | str
    wanted: str = ""
    verdict: Literal["", "passed", "FAILED", "met", "missed", "skipped"] = ""


def at_most(name: str, value: float, limit: float) -> Row:
    return Row(name, value, f"at most {limit:.3g}", "passed" if value <= limit else "FAILED")


def at_least(name: str, value: float, limit: float) -> Row:
    return Row(name, value, f"at least {limit:.3g}", "passed" if value >= limit else "FAILED")


class Workload(NamedTuple):
    device: str
    small: Mapping[str, int]
    """The sizes of the model that is checked."""
    large: Mapping[str, int]
    """Those of the model that is timed."""
    prompt_tokens: int
    reply_tokens: int
    """The mean length of a reply in the update."""
    update_trials: int
    sampled_trials: int
    sampled_tokens: int


def _sizes(layers: int, width: int, inner: int, heads: int, head: int, vocabulary: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "head_dim": head,
        "vocab_size": vocabulary,
    }


_QWEN3_4B, _TOY = _sizes(36, 2560, 9728, 32, 128, 151_936), _sizes(2, 64, 128, 4, 64, 512)
PAPER = Workload("cuda", _sizes(4, 512, 1024, 8, 128, 4096), _QWEN3_4B, 512, 1500, 16, 128, 256)
"""As in `paper-kuhn`, an optimiser step has 64 replies, and a turn has 128."""
TINY = Workload("cpu", _TOY, _TOY, 32, 24, 2, 8, 4)


def random_model(sizes: Mapping[str, int], device: str) -> Any:
    """A stock Qwen3 in bfloat16. The same sizes give the same weights."""
    gc.collect()  # A model's hooks keep it alive, and the last one must leave the GPU.
    torch.manual_seed(0)
    shape: dict[str, Any] = {"tie_word_embeddings": True, "max_position_embeddings": 8192, **sizes}
    with torch.device(device):
        return AutoModelForCausalLM.from_config(Qwen3Config(**shape), dtype=torch.bfloat16)


def random_policy(sizes: Mapping[str, int], device: str) -> Policy:
    tokenizer = Tokenizer(tiny.build_tokenizer(), context=8192)
    policy = Policy(random_model(sizes, device), tokenizer, ModelSource("random", "built-in"))
    policy.new_adapter(LORA, seed=0)
    shake(policy, seed=0)
    return policy


@torch.no_grad()
def shake(policy: Policy, seed: int) -> None:
    """A new adapter changes nothing, and half of its weights get no gradient."""
    torch.manual_seed(seed)
    for weight in policy.trainable().values():
        weight.normal_(0, 0.05)
    policy.mark_changed()


def _words(count: int, *place: object) -> Tokens:
    return tuple(Random(str(place)).choices(range(_WORDS), k=count))


def _prompt(length: int, trial: int, step: int) -> Tokens:
    """Half of it is the rules, which all share. The rest is a group's at first, and then the trial's own."""
    return _words(length // 2, "rules") + _words(length // 2, "state", trial if step else trial // _GROUP, step)


def trial_steps(trials: int, prompt_tokens: int, reply_tokens: int) -> list[Step]:
    """Four steps for each trial. The replies' lengths are log-normal, and cut at 2.7 times their mean."""
    rng, steps = Random(0), []
    for trial, number in product(range(trials), range(4)):
        length = int(min(rng.lognormvariate(log(reply_tokens) - 0.125, 0.5), 2.7 * reply_tokens)) + 1
        reply = Completion(_words(length, "reply", trial, number), (0.0,) * length, "stop")
        steps.append(step := as_step(_prompt(prompt_tokens, trial, number), reply))
        step.trial, step.advantage = trial, rng.gauss(0, 1)
    return steps


def turn_requests(trials: int, prompt_tokens: int, reply_tokens: int) -> list[Request]:
    """A later turn of each trial. No token stops a reply."""
    return [Request(_prompt(prompt_tokens, trial, 1), trial, reply_tokens) for trial in range(trials)]


def as_step(prompt: Tokens, reply: Completion) -> Step:
    return Step("", prompt, 0, (), 1.0, "", *reply, "ok", "")


def row_logprobs(model: Any, steps: Sequence[Step]) -> Tensor:
    """Those of all the reply tokens, from the model's own pass over padded rows, as trainers usually get them."""
    rows = [torch.tensor([*step.prompt_ids, *step.reply_ids], device=model.device) for step in steps]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    mask = torch.nn.utils.rnn.pad_sequence([*map(torch.ones_like, rows)], batch_first=True)
    kept = ids.shape[1] - len(steps[0].prompt_ids)  # All prompts are equally long.
    logits = model(ids, attention_mask=mask, logits_to_keep=kept + 1, use_cache=False).logits[:, :-1]
    logprobs = logits.float().log_softmax(2).gather(2, ids[:, -kept:, None])[..., 0]
    drawn: Tensor = logprobs[mask[:, -kept:].bool()]
    return drawn


def advantages(steps: Sequence[Step], device: str) -> Tensor:
    return torch.tensor([step.advantage for step in steps for _ in step.reply_ids], device=device)
