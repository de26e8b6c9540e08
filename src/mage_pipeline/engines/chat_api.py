"""One request to a chat endpoint, through the openai client, and the ways in which endpoints differ."""

import json
import re
from typing import Any

import openai

from mage_pipeline.config.sections import ChatConfig
from mage_pipeline.engines.http import Endpoint, Outage, Refusal
from mage_pipeline.log import warn_once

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
