"""vLLM in this process. It takes turns on the GPU with the learner."""

import gc
import os
from concurrent import futures
from itertools import count
from queue import SimpleQueue
from typing import Any, NamedTuple

from mage_pipeline.config import Settings
from mage_pipeline.config.installation import how_to_install
from mage_pipeline.engines import Completion, Sampling
from mage_pipeline.engines.decoding import PartialCompletion
from mage_pipeline.engines.vllm_calls import VllmCalls, extend, name_adapter, next_call
from mage_pipeline.engines.watchdog import no_orphans
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.models.loading import choose_device, choose_dtype, load_tokenizer, model_folder
from mage_pipeline.models.source import runs_own_code
from mage_pipeline.storage.checkpoint import Checkpoint, ModelSource, Weights
from mage_pipeline.storage.files import read_json

# These are the capacities that vLLM offers, from one that holds most adapters, so that it seldom has to restart.
_RANKS = (64, 128, 256, 320, 512)
_LONGEST_CHOICE = 256


def engine_arguments(settings: Settings, source: ModelSource, max_tokens: int, rank: int) -> dict[str, Any]:
    """The arguments of `vllm.LLM`. `rank` is its capacity for adapters, or 0 for none."""
    return {
        "model": model_folder(source),
        "dtype": str(choose_dtype(settings.model)).removeprefix("torch."),
        "max_model_len": min(load_tokenizer(source).context, max_tokens + _LONGEST_CHOICE),
        "logprobs_mode": "processed_logprobs",  # After temperature and constraint, as the learner scores them.
        "generation_config": "vllm",
        "enable_prefix_caching": True,
        "enable_sleep_mode": choose_device(settings.model) == "cuda",
        "gpu_memory_utilization": settings.vllm.gpu_memory,
        "trust_remote_code": runs_own_code(source.name),
        "use_tqdm_on_load": False,
        **({"enable_lora": True, "max_lora_rank": rank} if rank else {}),
        **settings.vllm.options,
    }


def _capacity_for(checkpoint: Checkpoint | None) -> int:
    if checkpoint and checkpoint.is_full:
        return 0
    rank = read_json(checkpoint.adapter_config)["r"] if checkpoint else 0
    if rank > _RANKS[-1]:
        raise InputError(f"lora.rank: vLLM serves ranks up to {_RANKS[-1]}.")
    return next(capacity for capacity in _RANKS if capacity >= rank)


class VllmEngine(VllmCalls):
    """vLLM starts at the first `load`, and again if later weights need a higher rank or longer sequences."""

    def __init__(self, settings: Settings, source: ModelSource) -> None:
        self._settings, self._source = settings, source
        self.llm: Any = None
        self._max_tokens, self._rank, self._asleep = 0, 0, False
        self._whole: str | None = None
        """The digest of the fully tuned model that has replaced the base."""
        self._adapter: Any = None
        self._ids: dict[str, int] = {}
        """vLLM's number for each adapter. Under a new one it would read the files again."""

    def load(self, weights: Weights, max_tokens: int) -> None:
        checkpoint, rank = weights.checkpoint, _capacity_for(weights.checkpoint)
        if not self.llm or max_tokens > self._max_tokens or (checkpoint and rank > self._rank):
            self.close()
            self._max_tokens, self._rank = max(max_tokens, self._max_tokens), max(rank, self._rank)
            self._start()
        elif self._asleep:
            self.llm.wake_up()
        self._asleep = False
        self._load_whole(checkpoint if checkpoint and checkpoint.is_full else None)
        self._load_adapter(checkpoint if checkpoint and not checkpoint.is_full else None)

    def reset(self) -> None:
        if self.llm:
            self._loop.cancel()

    def sleep(self) -> None:
        """The weights go to the CPU, and the KV cache is freed."""
        if self.llm and not self._asleep:
            self._loop.finish()
            self.llm.sleep(level=1)
            self._asleep = True

    def close(self) -> None:
        if self.llm:
            self._loop.finish()
            self.llm.llm_engine.engine_core.shutdown()
            self.llm = self._whole = self._adapter = None
            gc.collect()

    def _start(self) -> None:
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # Commands print their results on stdout.
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        try:
            from vllm import LLM
        except ModuleNotFoundError:
            advice = how_to_install("vllm", "install-gpu")
            raise InputError(f"rollout.engine: vLLM is not installed: {advice}.") from None
        arguments = engine_arguments(self._settings, self._source, self._max_tokens, self._rank)
        try:
            with no_orphans():
                self.llm = LLM(**arguments)
        except TypeError as error:
            raise InputError(f"vllm.options: {error}") from None
        except (RuntimeError, ValueError) as error:
            raise MageError(
                f"vLLM did not start: {error!s:.600}\nIf its KV cache has no room, raise vllm.gpu_memory or lower "
                "rollout.max_prompt_tokens and rollout.max_reply_tokens. If the GPU is full, lower vllm.gpu_memory."
            ) from error
        self._loop = VllmLoop(self.llm.llm_engine)

    def _load_whole(self, checkpoint: Checkpoint | None) -> None:
        """Swap in a fully tuned model, or with None, the base model again."""
        if (digest := checkpoint.digest_weights() if checkpoint else None) != self._whole:
            folder = str(checkpoint.whole_model.absolute()) if checkpoint else model_folder(self._source)
            self._loop.finish()
            self._whole = "in doubt"
            self.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
            if not self.llm.reset_prefix_cache():
                raise MageError("vLLM kept the prefix cache of its old weights.")
            self._whole = digest

    def _load_adapter(self, adapter: Checkpoint | None) -> None:
        from vllm.lora.request import LoRARequest

        self._adapter = None
        if adapter:
            name = name_adapter(adapter, self._source)
            self._adapter = LoRARequest(
                name, self._ids.setdefault(name, len(self._ids) + 1), str(adapter.folder.absolute())
            )

    def _begin(self, reply: PartialCompletion, sampling: Sampling) -> futures.Future[Completion]:
        return self._loop.submit(reply, sampling, self._adapter)


class _Job(NamedTuple):
    reply: PartialCompletion
    sampling: Sampling
    adapter: Any
    future: futures.Future[Completion]


class VllmLoop:
    """A thread that steps vLLM's engine, so that requests join its running batch and leave it one by one.

    That engine is not safe for two threads, so call `finish` before any other use of it.
    """

    def __init__(self, engine: Any) -> None:
        self._engine, self._thread, self._ids = engine, futures.ThreadPoolExecutor(1), count()
        self._new: SimpleQueue[_Job] = SimpleQueue()
        self._running: dict[str, _Job] = {}
        self._cancelled = False

    def submit(self, reply: PartialCompletion, sampling: Sampling, adapter: Any) -> futures.Future[Completion]:
        self._new.put(job := _Job(reply, sampling, adapter, futures.Future()))
        self._thread.submit(self._run)
        return job.future

    def finish(self) -> None:
        """Wait for all jobs."""
        self._thread.submit(self._run).result()

    def cancel(self) -> None:
        """Drop the jobs that are left."""
        self._cancelled = True
        self.finish()
        self._cancelled = False

    def _run(self) -> None:
        try:
            while self._running or not self._new.empty():
                while not self._new.empty():
                    self._add(self._new.get())
                if self._cancelled:
                    raise InterruptedError("the request was cancelled.")
                for answer in self._engine.step():
                    self._take(answer)
        except Exception as error:
            failed, self._running = self._running, {}
            for job in failed.values():
                job.future.set_exception(error)
            self._engine.abort_request([*failed])

    def _add(self, job: _Job) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self._running[name := str(next(self._ids))] = job
        prompt, options = next_call(job.reply, job.sampling)
        params = SamplingParams(**options, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
        [rendered] = self._engine.renderer.render_cmpl([{"prompt_token_ids": list(prompt)}])
        self._engine.add_request(name, rendered, params, lora_request=job.adapter)

    def _take(self, answer: Any) -> None:
        job, [output] = self._running[answer.request_id], answer.outputs
        drawn = zip(output.token_ids, output.logprobs, strict=True)
        extend(job.reply, [(token, ranked[token].logprob) for token, ranked in drawn])
        del self._running[answer.request_id]
        if job.reply.stop:
            job.future.set_result(job.reply.completion())
        else:
            self._add(job)
