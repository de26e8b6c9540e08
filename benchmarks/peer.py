"""Single-turn GRPO against TRL's GRPOTrainer: the same model, adapter, prompts, group size and reply length."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import peft
import torch
import transformers

from benchmarks.timing import fresh_policy, learn, now, seconds
from mage_pipeline.config import Settings
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.core.players import new_step
from mage_pipeline.engines import Request, Sampling
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.models.families import adapter_targets
from mage_pipeline.models.loading import choose_device, choose_dtype, load_tokenizer, model_folder
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.source import pin_model
from mage_pipeline.models.tokenizer import Tokenizer
from mage_pipeline.prompts.styles import Prompt

PROMPTS, GROUP, PROMPT_TOKENS = 4, 8, 200
_CONTINUOUS = {"page_size": 32, "num_blocks": 512, "max_batch_tokens": 256}
"""TRL's settings for continuous batching. Pages are shorter than a prompt, so that a group can share them."""
_WORDS = ("rock", "paper", "scissors", "won", "lost", "check", "bet", "call", "fold", "they", "play", "with", "the")


class Tuning(NamedTuple):
    """The settings on which TRL's speed depends."""

    micro_batch: int
    continuous_batching: bool = False


_CASES = {
    "vs_trl": (8, [Tuning(2), Tuning(4), Tuning(4, True), Tuning(2), Tuning(4)]),
    "vs_trl_long": (256, [Tuning(2)]),
}
"""For each figure, the tokens in a reply and the tunings to try."""


def measure(model: ModelConfig) -> dict[str, Any]:
    settings = Settings(model=model).changed(train={"entropy_target": None, "pull": 0, "minibatches": 1})
    figures: dict[str, Any] = {}
    compare(settings, 2, [Tuning(8)], prompt_tokens=8)  # To warm up.
    for name, (reply_tokens, tunings) in _CASES.items():
        figures[name], figures[f"{name}_detail"] = compare(settings, reply_tokens, tunings)
    return figures


def compare(
    settings: Settings, reply_tokens: int, tunings: Sequence[Tuning], prompt_tokens: int = PROMPT_TOKENS
) -> tuple[float, dict[str, Any]]:
    """How many times faster our step is than TRL's at its best tuning. The sides take turns, once for each tuning."""
    prompts = _write_prompts(load_tokenizer(pin_model(settings.model)), prompt_tokens)
    ours, theirs = [], defaultdict(list)
    for tuning in tunings:
        ours.append(seconds(partial(_our_step, settings, fresh_policy(settings), prompts, reply_tokens)))
        theirs[str(tuning)].append(_time_trl_step(settings, prompts, prompt_tokens, reply_tokens, tuning))
    return min(map(fmean, theirs.values())) / fmean(ours), {"seconds": ours, "trl_seconds": dict(theirs)}


def _write_prompts(tokenizer: Tokenizer, length: int) -> list[str]:
    """Prompts of `length` tokens that differ from the first word on, so that only a group shares anything."""
    texts = (" ".join([_WORDS[seed], *Random(seed).choices(_WORDS, k=length)]) for seed in range(PROMPTS))
    return [tokenizer.decode(tokenizer.encode(text)[:length]) for text in texts]


def _reward(reply: Sequence[int]) -> float:
    return fmean(token % 2 for token in reply)


def _our_step(settings: Settings, policy: Policy, prompts: Sequence[str], reply_tokens: int) -> None:
    """One GRPO step: sample a group of replies to each prompt, normalise their rewards, and update."""
    engine = TransformersEngine(policy, settings.rollout.pack_tokens, settings.rollout.cache_tokens)
    rows = [policy.tokenizer.encode(prompt) for prompt in prompts for _ in range(GROUP)]
    replies = engine.generate([Request(row, seed, reply_tokens) for seed, row in enumerate(rows)], Sampling())
    rewards = torch.tensor([_reward(reply.tokens) for reply in replies]).view(-1, GROUP)
    advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten().tolist()
    steps = [new_step(Prompt("", row), 1.0, "", reply, "") for row, reply in zip(rows, replies, strict=True)]
    for step, advantage in zip(steps, advantages, strict=True):
        step.advantage = advantage
    if learn(settings, policy, steps)["tokens/trained"] != len(rows) * reply_tokens:
        raise RuntimeError("our side trained on fewer tokens than asked for")


class _StepClock(transformers.TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = now() - self.started


def _time_trl_step(
    settings: Settings, prompts: Sequence[str], prompt_tokens: int, reply_tokens: int, tuning: Tuning
) -> float:
    """The seconds of one step of GRPOTrainer, without its set-up. Raises if it did other work than asked for."""
    from datasets import Dataset
    from trl.trainer.grpo_config import GRPOConfig
    from trl.trainer.grpo_trainer import GRPOTrainer

    folder, clock = model_folder(pin_model(settings.model)), _StepClock()
    lengths: list[tuple[int, int]] = []
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def reward(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        lengths.extend(zip(map(len, tokenizer(prompts).input_ids), map(len, completion_ids), strict=True))
        return [_reward(reply) for reply in completion_ids]

    lora, dtype = settings.lora, choose_dtype(settings.model)
    with TemporaryDirectory() as out, redirect_stdout(sys.stderr):
        config = GRPOConfig(
            out,
            max_steps=1,
            num_generations=GROUP,
            per_device_train_batch_size=tuning.micro_batch,
            gradient_accumulation_steps=len(prompts) * GROUP // tuning.micro_batch,
            use_transformers_continuous_batching=tuning.continuous_batching,
            transformers_continuous_batching_config=_CONTINUOUS,
            max_completion_length=reply_tokens,
            generation_kwargs={"eos_token_id": -1} if tuning.continuous_batching else {"min_new_tokens": reply_tokens},
            # TRL's fastest: no reference model, no recomputation, no padding, and bfloat16 only where that is native.
            beta=0.0,
            activation_checkpointing=False,
            pad_to_multiple_of=None,
            bf16=dtype == torch.bfloat16,
            use_cpu=choose_device(settings.model) == "cpu",
            disable_dropout=True,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        targets = adapter_targets(model, lora.modules)
        GRPOTrainer(
            model,
            reward,
            config,
            Dataset.from_dict({"prompt": prompts}),
            processing_class=tokenizer,
            callbacks=[clock],
            peft_config=peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets),
        ).train()
    if lengths != [(prompt_tokens, reply_tokens)] * len(prompts) * GROUP:
        raise RuntimeError(f"TRL did other work than asked for: {lengths}")
    return clock.seconds
