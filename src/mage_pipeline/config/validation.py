"""How settings are read: what is forgiven, and how a wrong value is reported."""

import re
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from mage_pipeline.errors import InputError, suggest

_SECRET_NAME = re.compile(
    r"(api.?key|(hf|access|auth|bearer)_token|authorization|password|secret|connection_string|auth\w*\.(key|token))$",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(r"(Bearer |sk-)\S{8,}|(x-)?api-key|authorization", re.IGNORECASE)
"""Matches an API key, or the name of the header that carries one."""


def _check_url(url: str) -> str:
    """URLs are stored and logged, so they may hold no secret. For that reason, no message repeats one."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("should look like http://host:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("should hold no password or query. Name the key's environment variable in api_key_env.")
    return url.rstrip("/")


def _check_variable(name: str) -> str:
    if not (name.isidentifier() and name.isupper()):
        raise ValueError("should be the name of an environment variable, in capitals, and not the key itself.")
    return name


def _check_no_secret(options: dict[str, Any]) -> dict[str, Any]:
    if path := next(_secrets(options, ""), None):
        raise ValueError(f"{path} would be stored and logged. Give a key through an environment variable.")
    return options


def _secrets(value: Any, path: str) -> Iterator[str]:
    """The dotted paths of what is named like a key, or looks like one."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            inner = f"{path}.{name}".lstrip(".")
            yield from [inner] if _SECRET_NAME.search(inner) else _secrets(item, inner)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _secrets(item, f"{path}[{index}]")
    elif isinstance(value, str) and _SECRET_VALUE.fullmatch(value):
        yield path


def _check_cron(cron: str) -> str:
    try:
        CronSim(cron, datetime.now())
    except CronSimError as error:
        raise ValueError(f"should be a cron line such as '0 2 * * *': {str(error).lower()}.") from None
    return cron


def _check_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"'{name}' is not a time zone. Write one such as Europe/Berlin or UTC.") from None
    return name


Url = Annotated[str, AfterValidator(_check_url)]
Variable = Annotated[str, AfterValidator(_check_variable)]
Cron = Annotated[str, AfterValidator(_check_cron)]
TimeZone = Annotated[str, AfterValidator(_check_timezone)]
Probability = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(gt=0, le=10**9)]
Name = Annotated[str, Field(min_length=1)]
Options = Annotated[dict[str, Any], BeforeValidator(lambda options: {} if options is None else options)]
LibraryOptions = Annotated[Options, AfterValidator(_check_no_secret)]


def respell(name: Any, known: Collection[str]) -> Any:
    """The name as `known` spells it, if only its letter case differs."""
    return (
        name if name in known else next((spelling for spelling in known if spelling.lower() == str(name).lower()), name)
    )


def switch_or(word: str) -> WrapValidator:
    """For a key that takes true, false or that word. pydantic would name only one of them in its error."""

    def read(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(respell(value, [word]))
        except ValidationError:
            raise ValueError(f"should be {word}, true or false, not {value!r:.80}.") from None

    return WrapValidator(read)


def _is_numeric(annotation: Any) -> bool:
    if get_origin(annotation) in (Union, UnionType, Annotated):
        parts = get_args(annotation)
        return bool not in parts and any(map(_is_numeric, parts))
    return annotation in (int, float)


class Section(BaseModel):
    """A block of settings: frozen, and strict about its keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if data is None:  # A heading with nothing under it.
            return {}
        if not isinstance(data, Mapping):
            return data
        spelled: dict[str, Any] = {}
        for key, value in data.items():
            name = respell(key, cls.model_fields)
            if name not in cls.model_fields:
                context = {"key": str(key), "hint": suggest(key, cls.model_fields)}
                raise PydanticCustomError("bad_key", "unknown key. {hint}", context)
            if name in spelled:
                raise PydanticCustomError("bad_key", "this key is given twice.", {"key": name})
            spelled[name] = value
        return spelled

    @field_validator("*", mode="before")
    @classmethod
    def _check_value(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[info.field_name or ""]
        if value is None and field.default == ():  # A list with nothing under it.
            return ()
        if isinstance(value, bool) and _is_numeric(field.annotation):
            raise ValueError(f"should be a number, not {str(value).lower()}.")
        choices = get_args(field.annotation)
        if not choices or not all(isinstance(choice, str) for choice in choices):
            return value
        if (choice := respell(str(value), choices)) in choices:
            return choice
        raise ValueError(f"'{value}' is not an option. {suggest(value, choices)}")


SectionT = TypeVar("SectionT", bound=Section)


def parse(model: type[SectionT], data: Any, at: str = "") -> SectionT:
    """Validate `data`, found under the key `at`. An error names the first wrong key in full."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InputError(_describe(error.errors()[0], at)) from None


def _describe(error: ErrorDetails, at: str) -> str:
    parts, message = [*error["loc"]], error["msg"].removeprefix("Value error, ")
    if error["type"] == "bad_key":
        parts.append(error["ctx"]["key"])
    elif error["type"] == "missing":
        message = "this key is required."
    elif error["type"] != "value_error":
        wanted = {"model_type": "should hold keys and values", "tuple_type": "should be a list"}
        message = f"{wanted.get(error['type'], message.removeprefix('Input '))}, not {error['input']!r:.80}."
    key = at + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
    return f"{key.lstrip('.') or 'the file'}: {message}"
