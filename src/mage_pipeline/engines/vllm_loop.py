"""A thread that steps vLLM's engine, so that requests join its running batch and leave it one by one."""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from queue import SimpleQueue
from typing import Any, NamedTuple

from mage_pipeline.engines import Completion, Sampling
from mage_pipeline.engines.drafts import Draft
from mage_pipeline.engines.vllm_calls import extend, next_call


class _Job(NamedTuple):
    draft: Draft
    sampling: Sampling
    adapter: Any
    future: Future[Completion]


class VllmLoop:
    """vLLM's engine is not safe for two threads, so call `finish` before any other use of it."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._thread, self._ids = engine, ThreadPoolExecutor(1), count()
        self._new: SimpleQueue[_Job] = SimpleQueue()
        self._running: dict[str, _Job] = {}
        self._cancelled = False

    def submit(self, draft: Draft, sampling: Sampling, adapter: Any) -> Future[Completion]:
        self._new.put(job := _Job(draft, sampling, adapter, Future()))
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
        prompt, options = next_call(job.draft, job.sampling)
        params = SamplingParams(**options, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
        [rendered] = self._engine.renderer.render_cmpl([{"prompt_token_ids": list(prompt)}])
        self._engine.add_request(name, rendered, params, lora_request=job.adapter)

    def _take(self, answer: Any) -> None:
        job, [output] = self._running[answer.request_id], answer.outputs
        drawn = zip(output.token_ids, output.logprobs, strict=True)
        extend(job.draft, [(token, ranked[token].logprob) for token, ranked in drawn])
        del self._running[answer.request_id]
        if job.draft.stop:
            job.future.set_result(job.draft.completion())
        else:
            self._add(job)
