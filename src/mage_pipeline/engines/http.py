"""JSON over HTTP to an OpenAI-style API, with a key that reaches no message and patience for outages."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any, TypeVar

import httpx
import tenacity

from mage_pipeline.errors import InputError, MageError

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
_PASSING = (408, 409, 429)


class Outage(MageError):
    """A failure that may pass."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Refusal(MageError):
    """The same request would fail again."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, url: str, key_variable: str | None, timeout: float) -> None:
        self.url, self._key_variable = url, key_variable
        self._key = os.environ.get(key_variable or "", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"the key in {key_variable} holds a character that HTTP cannot carry.")
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            limits=httpx.Limits(max_connections=None),
        )

    def request(self, path: str, body: Any = None) -> httpx.Response:
        """A POST, or a GET if there is no body."""
        try:
            response = self._client.request("GET" if body is None else "POST", f"{self.url}/{path}", json=body)
        except httpx.RequestError as error:
            raise Outage(f"{self.url} did not answer: {type(error).__name__}: {self._hide(str(error))}") from None
        status = response.status_code
        if response.is_success:
            return response
        if status in (401, 403):  # These answers tend to quote a part of the key.
            advice = f"Check the key in {self._key_variable}." if self._key_variable else "Set api_key_env."
            raise Refusal(f"{self.url} answered {status}. {advice}", status)
        message = f"{self.url}/{path} answered {status}: {self._hide(response.text)[:400]!r}"
        if response.is_server_error or status in _PASSING:
            wait = response.headers.get("retry-after", "")
            raise Outage(message, int(wait) if wait.isdecimal() else 0)
        raise Refusal(message, status)

    def read(self, path: str, body: Any, parse: Callable[[Any], ResultT]) -> ResultT:
        """An answer that `parse` cannot read counts as an outage."""
        response = self.request(path, body)
        try:
            return parse(response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Outage(f"{self.url}/{path} gave no whole answer: {self._hide(response.text)[:400]!r}") from None

    def _hide(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def map_patiently(
    attempt: Callable[[ItemT], ResultT], items: Iterable[ItemT], concurrency: int, patience: float
) -> list[ResultT]:
    """Each item is tried again, with back-off, until its outage has lasted `patience` seconds."""
    failures: list[BaseException] = []
    given_up = Event()
    back_off = tenacity.wait_random_exponential(multiplier=0.5, max=20)

    def wait(state: Any) -> float:
        return float(min(max(back_off(state), state.outcome.exception().retry_after), patience))

    def out_of_patience(state: Any) -> bool:
        # From the first failure, so that a long reply that was lost does not use up the time.
        since = vars(state).setdefault("first_failure", state.outcome_timestamp)
        return bool(state.outcome_timestamp - since >= patience)

    def unless_given_up(item: ItemT) -> ResultT:
        if given_up.is_set():
            raise MageError("another request has failed.")
        return attempt(item)

    def persist(item: ItemT) -> ResultT:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Outage),
            wait=wait,
            stop=out_of_patience,
            sleep=tenacity.sleep_using_event(given_up),
            reraise=True,
        )
        try:
            return retrying(unless_given_up, item)
        except Exception as error:
            failures.append(error)
            given_up.set()
            raise

    pool = ThreadPoolExecutor(concurrency)
    try:
        return list(pool.map(persist, items))
    except Exception:
        if isinstance(failures[0], Outage):
            raise MageError(f"{failures[0]}. Run again when it is back: finished work is kept.") from None
        raise failures[0] from None
    finally:
        given_up.set()
        pool.shutdown(wait=bool(failures), cancel_futures=True)
