"""JSON over HTTP to an OpenAI-style API, with a key that reaches no message and patience for outages."""

import os
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import tenacity

from mage_pipeline.errors import InputError, MageError
from mage_pipeline.process import LOOPBACK

ResultT = TypeVar("ResultT")
_PASSING = (408, 409, 429)


class Outage(MageError):
    """A failure that may pass."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Refusal(MageError):
    """A failure that the same request would meet again."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Endpoint:
    """An API's address and key, and what its answers mean."""

    def __init__(self, url: str, key_variable: str | None) -> None:
        self.url, self._key_variable = url, key_variable
        self.key = os.environ.get(key_variable or "", "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise InputError(f"the key in {key_variable} holds a character that HTTP cannot carry.")
        self.is_local = urlsplit(url).hostname in LOOPBACK
        """Whether the API is on this machine, where no proxy can reach it."""

    def silence(self, error: BaseException) -> Outage:
        return Outage(f"{self.url} did not answer: {type(error).__name__}: {self.quote(str(error))}")

    def failure(self, path: str, status: int, text: str, retry_after: str) -> MageError:
        if status == 401:  # These answers tend to quote a part of the key.
            advice = f"Check the key in {self._key_variable}." if self._key_variable else "Set api_key_env."
            return Refusal(f"{self.url} answered 401. {advice}", status)
        if status == 403:
            return Refusal(f"{self.url}/{path} denied access, with 403: {self.quote(text)}", status)
        message = f"{self.url}/{path} answered {status}: {self.quote(text)}"
        if status >= 500 or status in _PASSING:
            return Outage(message, int(retry_after) if retry_after.isdecimal() else 0)
        return Refusal(message, status)

    def quote(self, text: str) -> str:
        """The text, fit for a message: quoted, cut short, and without any part of the key."""
        if self.key:
            start, end = re.escape(self.key[:6]), re.escape(self.key[-4:])
            text = re.sub(rf"{start}[\w*.-]*|[*.]{{3,}}{end}", "[key]", text.replace(self.key, "[key]"))
        return repr(text[:400])


class Api(Endpoint):
    """A client for vLLM's servers, which have paths that the openai client lacks."""

    def __init__(self, url: str, key_variable: str | None, timeout: float) -> None:
        super().__init__(url, key_variable)
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            limits=httpx.Limits(max_connections=None),
            trust_env=not self.is_local,
        )

    def request(self, path: str, body: Any = None) -> httpx.Response:
        """A POST, or a GET if there is no body."""
        try:
            response = self._client.request("GET" if body is None else "POST", f"{self.url}/{path}", json=body)
        except httpx.RequestError as error:
            raise self.silence(error) from None
        if not response.is_success:
            raise self.failure(path, response.status_code, response.text, response.headers.get("retry-after", ""))
        return response

    def read(self, path: str, body: Any, parse: Callable[[Any], ResultT]) -> ResultT:
        """Send a request and parse its JSON. An answer that `parse` cannot read counts as an outage."""
        response = self.request(path, body)
        try:
            return parse(response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Outage(f"{self.url}/{path} gave no whole answer: {self.quote(response.text)}") from None


class RequestPool:
    """Threads for requests. Each is retried until its outage has lasted `patience` seconds, and then all fail."""

    def __init__(self, concurrency: int, patience: float) -> None:
        self._threads, self._patience = ThreadPoolExecutor(concurrency), patience
        self._given_up = Event()
        self._failure: Exception | None = None

    def submit(self, job: Callable[[], ResultT]) -> Future[ResultT]:
        return self._threads.submit(self._run, job)

    def persist(self, request: Callable[[], ResultT]) -> ResultT:
        """Within a job: make a request, through outages."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Outage),
            wait=self._pause,
            stop=self._is_out_of_patience,
            sleep=tenacity.sleep_using_event(self._given_up),
            reraise=True,
        )
        try:
            return retrying(lambda: self._unless_given_up(request))
        except Outage as outage:
            raise MageError(f"{outage}. Run again when it is back: finished work is kept.") from None

    def finish(self) -> None:
        """Wait for all jobs."""
        self._threads.shutdown()

    def cancel(self) -> None:
        """Drop the jobs that are left. After a failure, requests in flight are awaited, since they are paid for."""
        self._given_up.set()
        self._threads.shutdown(wait=self._failure is not None, cancel_futures=True)

    def _run(self, job: Callable[[], ResultT]) -> ResultT:
        try:
            return job()
        except Exception as error:
            self._failure = self._failure or error  # Whichever job is read first tells of the first failure.
            self._given_up.set()
            raise self._failure from None

    def _unless_given_up(self, request: Callable[[], ResultT]) -> ResultT:
        if self._given_up.is_set():
            raise MageError("another request has failed.")
        return request()

    def _pause(self, state: Any) -> float:
        back_off = tenacity.wait_random_exponential(multiplier=0.5, max=20)(state)
        return float(min(max(back_off, state.outcome.exception().retry_after), self._patience))

    def _is_out_of_patience(self, state: Any) -> bool:
        # From the first failure, so that a long reply that was lost does not use up the time.
        since = vars(state).setdefault("first_failure", state.outcome_timestamp)
        return bool(state.outcome_timestamp - since >= self._patience)
