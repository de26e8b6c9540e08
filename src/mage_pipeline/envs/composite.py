"""Opponents made of others: one drawn anew for each trial, and one that changes its strategy within a trial."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, product, repeat
from math import inf
from random import Random
from typing import Any, Self

from pydantic import Field, PositiveInt, StrictInt, model_serializer, model_validator

from mage_pipeline.config import Section
from mage_pipeline.config.sections import ChatConfig
from mage_pipeline.config.validation import Name, Options, parse, respell
from mage_pipeline.envs.base import Family, Move, Opponent
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import InputError

_TRIED_DRAWS = 100


class Composite(Opponent):
    @abstractmethod
    def pick(self, seed: int, episode: int) -> Opponent:
        """Who plays that episode of the trial with that seed. It may be a composite in turn."""

    def hidden(self, seed: int) -> dict[str, Any]:
        """The value of each option that is drawn for the trial with that seed."""
        return {}

    def act(self, game: Any, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        raise TypeError("a composite needs its trial's seed, so ask `playing` who acts for it.")


class _Range(Section):
    between: tuple[StrictInt, StrictInt] | tuple[float, float] | None = Field(None, union_mode="left_to_right")
    one_of: tuple[Any, ...] = ()

    @property
    def is_whole(self) -> bool:
        return bool(self.between and isinstance(self.between[0], int))

    def draw(self, rng: Random) -> Any:
        if not self.between:
            return rng.choice(self.one_of)
        return rng.randint(*map(int, self.between)) if self.is_whole else rng.uniform(*self.between)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.between) == bool(self.one_of) or (self.between and self.between[0] > self.between[1]):
            raise ValueError("should be {between: [low, high]} or {one_of: [first, second, ...]}.")
        return self


def has_range(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _is_range(value) or any(map(has_range, value.values()))
    return isinstance(value, list | tuple) and any(map(has_range, value))


def _is_range(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value.keys() & _Range.model_fields.keys())


def _fill(value: Any, choose: Callable[[_Range, str], Any], at: str) -> Any:
    if _is_range(value):
        return choose(parse(_Range, value, at), at)
    if isinstance(value, Mapping):
        return {key: _fill(item, choose, f"{at}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_fill(item, choose, f"{at}[{index}]") for index, item in enumerate(value)]
    return value


def _typed(pattern: Any, parsed: Any) -> Any:
    """The pattern with each `between` in whole numbers where its option takes only those, and else in fractions."""
    if _is_range(pattern):
        number = int if isinstance(parsed, int) else float
        return {"between": [*map(number, between)]} if (between := _Range(**pattern).between) else pattern
    if isinstance(pattern, Mapping) and isinstance(parsed, Mapping):
        return {key: _typed(item, parsed.get(respell(key, parsed))) for key, item in pattern.items()}
    if isinstance(pattern, list | tuple) and isinstance(parsed, list):
        return [*map(_typed, pattern, chain(parsed, repeat(None)))]
    return pattern


def _candidates(pattern: Any, other: Any) -> list[Any]:
    """Values that a pattern can draw, led by those that the `other` pattern can draw too."""
    theirs = _Range(**other) if _is_range(other) else _Range(one_of=(other,))
    if _is_range(pattern) and (between := _Range(**pattern).between):
        if theirs.between:  # Two ranges of fractions that only touch share no draw.
            low, high = max(between[0], theirs.between[0]), min(between[1], theirs.between[1])
            if theirs.is_whole:
                return [low if low <= high else between[1]]
            is_point = between[0] == between[1] or theirs.between[0] == theirs.between[1]
            return [(low + high) / 2 if low < high or (low == high and is_point) else sum(between) / 2]
        numbers = (value for value in theirs.one_of if isinstance(value, int | float))
        usual = [*between] if _Range(**pattern).is_whole else [sum(between) / 2]
        return sorted(number for number in numbers if between[0] <= number <= between[1]) or usual
    if _is_range(pattern):

        def is_shared(value: Any) -> bool:
            return value in _candidates(other, value) if theirs.between else value in theirs.one_of

        return sorted(_Range(**pattern).one_of, key=lambda value: (not is_shared(value), repr(value)))
    if isinstance(pattern, Mapping):
        parts = (
            _candidates(item, other.get(key) if isinstance(other, Mapping) else None) for key, item in pattern.items()
        )
        return [dict(zip(pattern, values, strict=True)) for values in islice(product(*parts), _TRIED_DRAWS)]
    if isinstance(pattern, list | tuple):
        beside = other if isinstance(other, list | tuple) and len(other) == len(pattern) else [None] * len(pattern)
        return [list(values) for values in islice(product(*map(_candidates, pattern, beside)), _TRIED_DRAWS)]
    return [pattern]


class Drawn(Composite):
    """A parametric family: an opponent whose options hold ranges."""

    kind: type[Opponent]
    options: dict[str, Any]

    @classmethod
    def checked(cls, kind: type[Opponent], options: dict[str, Any], at: str) -> Self:
        """Build a family, and check it on the ends of all ranges, every listed value, and some draws."""
        if issubclass(kind, Family):
            raise InputError(f"{at}: a family of tasks takes no ranges. List it once for each value.")
        for turn in range(_TRIED_DRAWS):
            usual = parse(kind, _fill(options, partial(_in_turn, turn), at), at).model_dump(mode="json")
        family = cls(kind=kind, options=usual | _typed(options, usual))
        for seed in range(_TRIED_DRAWS):
            family.pick(seed, 0, at)
        return family

    def pick(self, seed: int, episode: int, at: str = "options") -> Opponent:
        return parse(self.kind, self._draw(seed, at)[0], at)

    def hidden(self, seed: int) -> dict[str, Any]:
        return {place.removeprefix("."): value for place, value in self._draw(seed, "")[1].items()}

    def _draw(self, seed: int, at: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The options of one member, and the drawn values alone by their places."""
        rng, values = Random(derive(seed, "family")), dict[str, Any]()
        return _fill(self.options, lambda spread, place: values.setdefault(place, spread.draw(rng)), at), values

    def members_near(self, options: Mapping[str, Any]) -> Iterator[Opponent]:
        """Some opponents that this family can draw. If `options` describe one of its draws, that is among them."""
        for drawn in _candidates(self.options, options):
            with suppress(InputError):
                yield parse(self.kind, drawn)

    @model_serializer
    def _as_written(self) -> dict[str, Any]:
        return self.options


def _in_turn(turn: int, spread: _Range, at: str) -> Any:
    return float(spread.between[turn % 2]) if spread.between else spread.one_of[turn % len(spread.one_of)]


class Strategy(Section):
    kind: Name
    options: Options = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: Any) -> Any:
        return {"kind": data} if isinstance(data, str) else data


class Switching(Composite):
    """Plays `first` for `after` episodes, and `then` for the rest of the trial."""

    first: Strategy
    then: Strategy
    after: PositiveInt = 1
    _players: tuple[Opponent, ...] = ()

    def parts(self, episodes: float) -> tuple[Opponent, ...]:
        """The strategies that get to play in a trial of that length."""
        return self._players[: 1 + (episodes > self.after)]

    def seat(self, build: Callable[[Strategy, str], Opponent]) -> Self:
        self._players = build(self.first, "first"), build(self.then, "then")
        return self

    def pick(self, seed: int, episode: int) -> Opponent:
        switched = episode >= self.after
        return playing(self._players[switched], derive(seed, switched), episode)

    def hidden(self, seed: int) -> dict[str, Any]:
        return {
            f"{part}.{option}": value
            for switched, part in ((False, "first"), (True, "then"))
            if isinstance(player := self._players[switched], Composite)
            for option, value in player.hidden(derive(seed, switched)).items()
        }


def playing(opponent: Opponent, seed: int, episode: int) -> Opponent:
    return playing(opponent.pick(seed, episode), seed, episode) if isinstance(opponent, Composite) else opponent


def persona_of(chat: ChatConfig, seed: int) -> str:
    """A chat model's persona in the trial with that seed."""
    return Random(derive(seed, "family")).choice(chat.personas)


def is_drawn(player: object) -> bool:
    """Whether it may be another opponent in each trial."""
    return any(map(is_drawn, player.parts(inf))) if isinstance(player, Switching) else isinstance(player, Composite)
