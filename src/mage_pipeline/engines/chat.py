"""A frozen model behind a chat endpoint. Each reply is paid for once, and then read from disk."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from mage_pipeline.config.sections import ChatConfig
from mage_pipeline.engines.http import RequestPool
from mage_pipeline.engines.later import Later, later
from mage_pipeline.errors import InputError, MageError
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
        from mage_pipeline.engines.chat_api import ChatApi  # Slow to import, and most runs have no chat model.

        self._name, self.settings, self._folder = name, settings, store / digest_of(name)
        self._api, self._pool = ChatApi(name, settings), RequestPool(settings.concurrency, settings.patience)
        self._asked: dict[tuple[str, int], Later[ChatReply]] = {}

    def ask(self, prompt: str, seed: int) -> Later[ChatReply]:
        """Equal prompts with equal seeds share one reply, as the trials of a group should."""
        if (key := (prompt, seed)) not in self._asked:
            self._asked[key] = later(self._pool.submit(partial(self._pool.persist, partial(self._reply, key))))
        return self._asked[key]

    def forget(self) -> None:
        """Drop the requests that have not been answered."""
        self._pool.cancel()
        self._pool, self._asked = RequestPool(self.settings.concurrency, self.settings.patience), {}

    def _reply(self, prompt: tuple[str, int]) -> ChatReply:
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

    def _body(self, prompt: str, seed: int) -> dict[str, Any]:
        settings = self.settings
        messages = [{"role": "system", "content": settings.persona}, {"role": "user", "content": prompt}]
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
