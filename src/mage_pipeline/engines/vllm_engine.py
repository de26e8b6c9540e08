"""vLLM in this process. It takes turns on the GPU with the learner."""

import gc
import os
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from itertools import count
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

from mage_pipeline.config import Settings
from mage_pipeline.config.installation import how_to_install
from mage_pipeline.engines import Completion, Sampling
from mage_pipeline.engines.decoding import PartialCompletion
from mage_pipeline.engines.vllm_calls import Call, VllmCalls, extend, name_adapter, next_call
from mage_pipeline.engines.watchdog import no_orphans, overhearing
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.log import warn
from mage_pipeline.models.loading import choose_device, choose_dtype, load_tokenizer, model_folder
from mage_pipeline.models.source import runs_own_code
from mage_pipeline.storage.checkpoint import Checkpoint, ModelSource, Weights
from mage_pipeline.storage.files import read_json

# These are the capacities that vLLM offers, from one that holds most adapters, so that it seldom has to restart.
_RANKS = (64, 128, 256, 320, 512)
_LONGEST_CHOICE = 256
_RESTARTS = 2
"""How often a dead core is started again, while no reply gets finished."""


def engine_arguments(settings: Settings, source: ModelSource, max_tokens: int, rank: int) -> dict[str, Any]:
    """The arguments of `vllm.LLM`. `rank` is its capacity for adapters, or 0 for none."""
    # The agent decodes beside each of its snapshots, or beside one rival. A league's entrants are read only once.
    together = 1 + (settings.snapshots.keep if settings.snapshots.every else 1)
    adapters = {"max_lora_rank": rank, "max_loras": together}
    if "max_loras" not in settings.vllm.options:
        adapters["max_cpu_loras"] = together + settings.league.max_checkpoints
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
        **({"enable_lora": True, **adapters} if rank else {}),
        **settings.vllm.options,
    }


def _capacity_for(checkpoint: Checkpoint | None) -> int:
    if checkpoint and checkpoint.is_full:
        return 0
    rank = read_json(checkpoint.adapter_config)["r"] if checkpoint else 0
    if rank > _RANKS[-1]:
        raise InputError(f"lora.rank: vLLM serves ranks up to {_RANKS[-1]}.")
    return next(capacity for capacity in _RANKS if capacity >= rank)


def _report_end(client: Any) -> None:
    """A core that is killed tells nobody, and vLLM's client would wait for its answers for ever."""
    from vllm.v1.engine.exceptions import EngineDeadError

    client.output_queue_thread.join()
    client.outputs_queue.put(EngineDeadError())
    for waiting in [*client.utility_results.values()]:
        waiting.set_exception(EngineDeadError())


class VllmEngine(VllmCalls):
    """vLLM starts at the first `load`. It starts again if it dies, or if weights need a higher rank or more tokens."""

    def __init__(self, settings: Settings, source: ModelSource) -> None:
        self._settings, self._source, self._loop = settings, source, VllmLoop(self)
        self.llm: Any = None
        self.deaths = 0
        """Those since the last finished reply."""
        self._max_tokens, self._rank, self._asleep = 0, 0, False
        self._whole: Checkpoint | None = None
        """The fully tuned model that is to replace the base."""
        self._held: str | None = None
        """The digest of the one that has."""
        self._adapter: Any = None
        self._ids: dict[str, int] = {}
        """vLLM's number for each adapter. Under a new one it would read the files again."""

    def load(self, weights: Weights, max_tokens: int) -> None:
        checkpoint, rank = weights.checkpoint, _capacity_for(weights.checkpoint)
        if max_tokens > self._max_tokens or (rank > self._rank and (checkpoint or not self.llm)):
            self.close()
            self._max_tokens, self._rank = max(max_tokens, self._max_tokens), max(rank, self._rank)
        whole = checkpoint if checkpoint and checkpoint.is_full else None
        if not self.llm or self._asleep or self._held != (whole.digest_weights() if whole else None):
            self._loop.finish()
            self._whole = whole
            self.make_ready()
        self._load_adapter(None if whole else checkpoint)

    def reset(self) -> None:
        self._loop.cancel()

    def sleep(self) -> None:
        """The weights go to the CPU, and the KV cache is freed."""
        self._loop.finish()
        if self.llm and not self._asleep:
            with self.surviving():
                self.llm.sleep(level=1)
                self._asleep = True

    def close(self) -> None:
        self._loop.finish()
        self._shut_down()

    def make_ready(self) -> None:
        """Have vLLM running and awake, with the whole model that was asked for."""
        while True:
            if not self.llm:
                self._start()
            with self.surviving():
                if self._asleep:
                    self.llm.wake_up()
                    self._asleep = False
                return self._load_whole()

    @contextmanager
    def surviving(self) -> Iterator[None]:
        """If vLLM's core dies, the block ends and `llm` is None. vLLM itself never gets over that."""
        from vllm.v1.engine.exceptions import EngineDeadError

        try:
            yield
        except EngineDeadError:
            self._shut_down()
            self.deaths += 1
            cause = self._last_words() or "It printed nothing, as when the system ends it for lack of memory."
            if self.deaths > _RESTARTS:
                raise MageError(
                    f"vLLM's core keeps dying. If the GPU ran out of memory, lower vllm.gpu_memory. "
                    f"Finished work is kept.\n{cause}"
                ) from None
            warn(f"vLLM's core died, and is started again.\n{cause}")

    def _shut_down(self) -> None:
        if self.llm:
            self.llm.llm_engine.engine_core.shutdown()
            self.llm, self._held, self._asleep = None, None, False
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
            with no_orphans(), overhearing() as self._last_words:
                self.llm = LLM(**arguments)
        except TypeError as error:
            raise InputError(f"vllm.options: {error}") from None
        except (RuntimeError, ValueError) as error:
            raise MageError(
                f"vLLM did not start: {error!s:.600}\n{self._last_words()}\n"
                "If its KV cache has no room, raise vllm.gpu_memory or lower rollout.max_prompt_tokens and "
                "rollout.max_reply_tokens. If the GPU is full, lower vllm.gpu_memory."
            ) from error
        if hasattr(client := self.llm.llm_engine.engine_core, "output_queue_thread"):
            Thread(target=_report_end, args=[client], daemon=True).start()

    def _load_whole(self) -> None:
        """Swap in the fully tuned model, or if there is none, the base model again."""
        if (digest := self._whole.digest_weights() if self._whole else None) != self._held:
            folder = str(self._whole.whole_model.absolute()) if self._whole else model_folder(self._source)
            self._held = "in doubt"
            self.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
            if not self.llm.reset_prefix_cache():
                raise MageError("vLLM kept the prefix cache of its old weights.")
            self._held = digest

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
    call: Call
    """It is kept, so that it has the same seed if it must be made again."""


class VllmLoop:
    """A thread that steps vLLM's engine, so that requests join its running batch and leave it one by one.

    That engine is not safe for two threads, so call `finish` before any other use of it.
    """

    def __init__(self, owner: VllmEngine) -> None:
        self._owner, self._thread, self._ids = owner, futures.ThreadPoolExecutor(1), count()
        self._new: SimpleQueue[_Job] = SimpleQueue()
        self._running: dict[str, _Job] = {}
        self._cancelled = False

    def submit(self, reply: PartialCompletion, sampling: Sampling, adapter: Any) -> futures.Future[Completion]:
        self._new.put(job := _Job(reply, sampling, adapter, futures.Future(), next_call(reply, sampling)))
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
        owner = self._owner
        try:
            while self._running or not self._new.empty():
                if self._cancelled:
                    raise InterruptedError("the request was cancelled.")
                if not owner.llm:
                    for name in [*self._running]:
                        self._new.put(self._running.pop(name))
                    owner.make_ready()
                with owner.surviving():
                    while not self._new.empty():
                        self._add(self._new.get())
                    for answer in owner.llm.llm_engine.step():
                        self._take(answer)
        except Exception as error:
            failed, self._running = self._running, {}
            for job in [*failed.values(), *(self._new.get() for _ in range(self._new.qsize()))]:
                job.future.set_exception(error)
            if owner.llm:
                owner.llm.llm_engine.abort_request([*failed])

    def _add(self, job: _Job) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self._running[name := str(next(self._ids))] = job
        (prompt, options), engine = job.call, self._owner.llm.llm_engine
        params = SamplingParams(**options, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
        [rendered] = engine.renderer.render_cmpl([{"prompt_token_ids": list(prompt)}])
        engine.add_request(name, rendered, params, lora_request=job.adapter)

    def _take(self, answer: Any) -> None:
        job, [output] = self._running[answer.request_id], answer.outputs
        drawn = zip(output.token_ids, output.logprobs, strict=True)
        extend(job.reply, [(token, ranked[token].logprob) for token, ranked in drawn])
        following = None if job.reply.stop else job._replace(call=next_call(job.reply, job.sampling))
        del self._running[answer.request_id]
        if following:
            self._add(following)
        else:
            self._owner.deaths = 0
            job.future.set_result(job.reply.completion())
