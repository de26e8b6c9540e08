"""A frozen model behind a chat endpoint. Each reply is paid for once, and then read from disk."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import openai
from filelock import FileLock

from mage_pipeline.config.sections import ChatConfig
from mage_pipeline.engines.futures import Future, pending
from mage_pipeline.engines.http import Endpoint, Outage, Refusal, RequestPool
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.log import warn_once
from mage_pipeline.storage.files import FORMAT, check_format, digest_of, read_json, write_json


class ChatReply(NamedTuple):
    text: str
    cut_off: bool
    tokens: int
    """The tokens of prompt and reply together, as the endpoint counts them."""


class ChatModel:
    def __init__(self, name: str, settings: ChatConfig, store: Path) -> None:
        if settings.api_key_env and not os.environ.get(settings.api_key_env):
            raise InputError(f"the player '{name}' needs a key in the environment variable {settings.api_key_env}.")
        self._name, self.settings, self._folder = name, settings, store / digest_of(name)
        self._api, self._pool = ChatApi(name, settings), RequestPool(settings.concurrency, settings.patience)
        self._asked: dict[tuple[str, int, str], Future[ChatReply]] = {}

    def ask(self, prompt: str, seed: int, persona: str = "") -> Future[ChatReply]:
        """Equal prompts with equal seeds share one reply, as the trials of a group should."""
        if (key := (prompt, seed, persona)) not in self._asked:
            self._asked[key] = pending(self._pool.submit(partial(self._pool.persist, partial(self._reply, key))))
        return self._asked[key]

    def reset(self) -> None:
        """Drop the requests that have not been answered."""
        self._pool.cancel()
        self._pool, self._asked = RequestPool(self.settings.concurrency, self.settings.patience), {}

    def _reply(self, prompt: tuple[str, int, str]) -> ChatReply:
        body = self._body(*prompt)
        file = self._folder / "replies" / f"{digest_of(self.settings.url, body, prompt[1])}.json"
        with suppress(InputError):
            stored = read_json(file)
            check_format(stored.pop("format"), file)
            return ChatReply(**stored)
        self._wait_for_turn()
        answer = self._api.complete(body)
        with self._ledger() as ledger:  # First, since an answer that cannot be read is billed too.
            ledger["tokens"] += (tokens := _count_tokens(answer, body))
        reply = ChatReply(*self._api.read(answer), tokens)
        write_json(file, {"format": FORMAT, **reply._asdict()})
        return reply

    def _body(self, prompt: str, seed: int, persona: str) -> dict[str, Any]:
        settings = self.settings
        messages = [{"role": "system", "content": persona}, {"role": "user", "content": prompt}]
        body = {
            "model": settings.model,
            "messages": [message for message in messages if message["content"]],
            "temperature": settings.temperature,
            "max_tokens": settings.max_tokens,
            "seed": seed % (1 << 31),
        }
        return {name: value for name, value in (body | settings.body).items() if value is not None}

    def _wait_for_turn(self) -> None:
        budget, rate = self.settings.token_budget, self.settings.requests_per_minute
        with self._ledger() as ledger:
            if budget and ledger["tokens"] >= budget:
                raise MageError(
                    f"the player '{self._name}' has used {ledger['tokens']} tokens of its token_budget of {budget}. "
                    "Raise it and run again: its replies are kept."
                )
            turn = ledger["last_turn"] = max(time.time(), ledger["last_turn"] + 60 / rate) if rate else time.time()
        time.sleep(max(0, turn - time.time()))

    @contextmanager
    def _ledger(self) -> Iterator[dict[str, Any]]:
        """The tokens spent and the last request's time. They are on disk, to hold across workers and resumes."""
        file = self._folder / "ledger.json"
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / ".lock").acquire(poll_interval=0.005):
            ledger = read_json(file) if file.exists() else {"format": FORMAT, "tokens": 0, "last_turn": 0}
            check_format(ledger["format"], file)
            yield ledger
            write_json(file, ledger)


def _count_tokens(answer: Any, body: dict[str, Any]) -> int:
    try:
        return int(answer["usage"]["total_tokens"] or "none")
    except (LookupError, TypeError, ValueError):
        # Where an endpoint counts nothing, three characters to a token errs on the high side.
        return (len(str(body["messages"])) + len(str(answer))) // 3


_PATH = "chat/completions"
_REPLACEMENTS = {"max_tokens": "max_completion_tokens", "temperature": None, "seed": None}
"""The fields that reasoning models may reject, each with the one that they take in its place."""
_UNSUPPORTED = re.compile(
    r"unsupported|not (be )?(support|permitted|allowed)|unknown|unrecognized|deprecated|extra_forbidden", re.IGNORECASE
)
_FILTERED = re.compile(r"content.?(filter|policy|management)|invalid_prompt|moderation|flagged", re.IGNORECASE)
_NEEDED_HEADERS = ("accept", "content-type", "user-agent")
_rejected: dict[tuple[str, str], set[str]] = {}
"""The fields that each URL and model has rejected, so that a process asks only once."""


class ChatApi(Endpoint):
    """Requests through the openai client, and the ways in which endpoints differ."""

    def __init__(self, name: str, settings: ChatConfig) -> None:
        super().__init__(settings.url, settings.api_key_env)
        self._name, self._rejected = name, _rejected.setdefault((settings.url, settings.model), set())
        self._client = openai.OpenAI(
            base_url=settings.url,
            api_key=self.key or "none",
            timeout=openai.Timeout(settings.timeout, connect=min(settings.timeout, 10)),
            max_retries=0,  # Its own retries would pass over the rate limit, the patience and a spent quota.
            http_client=openai.DefaultHttpxClient(trust_env=not self.is_local),
        )
        # The client adds what the environment holds for OpenAI, and this may be anyone's server.
        others = (header for header in self._client.default_headers if header.lower() not in _NEEDED_HEADERS)
        self._headers: dict[str, Any] = dict.fromkeys(others, openai.omit)
        self._headers["Authorization"] = f"Bearer {self.key}" if self.key else openai.omit

    def complete(self, body: dict[str, Any]) -> Any:
        """The answer as JSON, or as text if it is none. A prompt that the endpoint filters gets an empty reply."""
        sent = {_REPLACEMENTS[name] if name in self._rejected else name: value for name, value in body.items()}
        fields = {name: value for name, value in sent.items() if name}
        try:
            text = self._client.chat.completions.with_raw_response.create(
                model=body["model"], messages=body["messages"], extra_body=fields, extra_headers=self._headers
            ).text
        except openai.APIConnectionError as error:
            raise self.silence(error.__cause__ or error) from None
        except openai.APIStatusError as error:
            status, text = error.status_code, error.response.text
            if status in (400, 403) and _FILTERED.search(text):
                return {"choices": [{"message": {}, "finish_reason": "content_filter"}]}
            if status in (400, 422) and _UNSUPPORTED.search(text) and (field := _blamed(fields, error.param or text)):
                self._rejected.add(field)
                instead = f"{_REPLACEMENTS[field]} is sent in its place" if _REPLACEMENTS[field] else "it is left out"
                warn_once(f"the endpoint of '{self._name}' rejects {field}, so {instead}.")
                return self.complete(body)
            if "insufficient_quota" in (error.code, error.type):
                advice = "Add credit, and run again: its replies are kept."
                raise Refusal(f"the account behind '{self._name}' has spent its quota. {advice}", status) from None
            raise self.failure(_PATH, status, text, error.response.headers.get("retry-after", "")) from None
        try:
            return json.loads(text)
        except ValueError:
            return text

    def read(self, answer: Any) -> tuple[str, bool]:
        """The reply's text, and whether it was cut off. An answer that cannot be read counts as an outage."""
        try:
            choice = answer["choices"][0]
            ending = choice.get("finish_reason")
            if ending == "content_filter":
                warn_once(f"the endpoint of '{self._name}' has filtered a prompt or reply. Each costs it a turn.")
                return "", False
            content = choice["message"].get("content") or ""
            parts = [content] if isinstance(content, str) else [p["text"] for p in content if p["type"] == "text"]
            if ending not in ("error", "abort"):
                return "".join(parts), ending == "length"
        except (LookupError, TypeError, AttributeError):
            pass
        raise Outage(f"{self.url}/{_PATH} gave no whole answer: {self.quote(str(answer))}")


def _blamed(fields: dict[str, Any], complaint: str) -> str | None:
    return next((name for name in _REPLACEMENTS if name in fields and re.search(rf"\b{name}\b", complaint)), None)
