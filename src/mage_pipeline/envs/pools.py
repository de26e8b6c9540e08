"""The opponents that the settings name, built and checked against each other."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from mage_pipeline.config import OpponentConfig, Settings
from mage_pipeline.config.sections import ALL, SNAPSHOT, AgentConfig, ChatConfig, FrozenModel
from mage_pipeline.config.validation import respell
from mage_pipeline.envs import Environment, Family, Opponent
from mage_pipeline.envs.base import MixedOpponent
from mage_pipeline.envs.composite import Drawn, Switching
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.registry import build_opponent, full_name, opponent_kinds
from mage_pipeline.errors import InputError, blaming
from mage_pipeline.storage.agents import digest_agent, find_checkpoint
from mage_pipeline.storage.files import digest_of

_Pool = list[tuple[OpponentConfig, Opponent | FrozenModel]]


def load_pools(game: type[Environment], settings: Settings, trains: bool = True) -> tuple[_Pool, _Pool, _Pool, _Pool]:
    """The training, validation and held-out pools, and the guests. Unless it `trains` here, all are held out."""
    given = settings.population
    own_train, own_heldout = (
        (game.train_pool, game.heldout_pool) if trains else ((), (*game.train_pool, *game.heldout_pool))
    )
    train = _load_pool(game, own_train if given.train is None else given.train, "population.train")
    heldout = _load_pool(game, own_heldout if given.heldout is None else given.heldout, "population.heldout")
    usual = game.validation_pool if settings.validates and trains else ()
    validation = _load_pool(game, usual if given.validation is None else given.validation, "population.validation")
    played = {"train": train, "validation": validation or train} if trains else {"heldout": heldout}
    for split, pool in played.items():
        if not any(config.weight for config, _ in pool):
            raise InputError(f"population.{split}: needs an opponent with a weight above 0.")
    if weightless := [config.name for config, _ in heldout if not config.weight]:
        raise InputError(
            f"population.heldout: '{weightless[0]}' needs a weight above 0, since `all` covers every opponent."
        )

    if game.seats == 1 and any(isinstance(build_opponent(game, entry, ""), Family) for entry in game.train_pool):
        players = [config.name for config, own in train + validation + heldout if not isinstance(own, Family)]
        if players:
            raise InputError(f"population: '{players[0]}' is a player, and this game's pools hold families of tasks.")

    # The game's own list gives way to the user's training pool.
    names = {config.name for config, _ in train}
    unseen = [(config, opponent) for config, opponent in heldout if config.name not in names]
    if given.heldout is not None and len(unseen) < len(heldout):
        name = next(config.name for config, _ in heldout if config.name in names)
        raise InputError(f"population.heldout: '{name}' is also in the training pool, as '{name}'.")
    guests = _load_pool(game, given.guests, "population.guests")
    if taken := {config.name for config, _ in guests} & {config.name for config, _ in train + unseen}:
        raise InputError(f"population.guests: '{min(taken)}' is already the name of an opponent.")
    named = {config.name: opponent for config, opponent in train + unseen + guests}
    if others := [config.name for config, opponent in validation if named.get(config.name, opponent) != opponent]:
        raise InputError(f"population.validation: '{others[0]}' is already the name of another opponent.")
    return train, validation, unseen, guests


def _load_pool(game: type[Environment], configs: Sequence[OpponentConfig], key: str) -> _Pool:
    kinds = [*opponent_kinds(game)]
    configs = [_respelled(config, kinds) for config in configs]
    taken = {ALL}
    for index, config in enumerate(configs):
        if config.name in taken or config.name.startswith(SNAPSHOT):
            raise InputError(f"{key}[{index}].name: '{config.name}' is taken. Give this opponent another name.")
        taken.add(config.name)
    if len(configs) > 1 and not any((config.kind or config.name) in kinds for config in configs):
        raise InputError(
            f"{key}: this game has none of these opponents. Delete `population` to use its own, or choose among: "
            f"{', '.join(kinds):.300}."
        )
    return [(config, _load_opponent(game, config, f"{key}[{index}]")) for index, config in enumerate(configs)]


def _load_opponent(game: type[Environment], config: OpponentConfig, at: str) -> Opponent | FrozenModel:
    if not isinstance(opponent := build_opponent(game, config, at), AgentConfig):
        return opponent
    with blaming(f"{at}.options.checkpoint"):
        checkpoint = find_checkpoint(opponent.checkpoint)
        digest = digest_agent(checkpoint, state := checkpoint.read_state())
        if not state.spec:
            raise InputError(f"{opponent.checkpoint} holds no prompts, so it cannot play by itself.")
        if opponent.digest not in (None, digest):
            raise InputError(f"{opponent.checkpoint} is no longer the agent with the digest {opponent.digest}.")
    return opponent.model_copy(update={"digest": digest})


def _respelled(config: OpponentConfig, kinds: Sequence[str]) -> OpponentConfig:
    """A name that also serves as the kind is spelled as the game spells it."""
    key = "kind" if config.kind else "name"
    return config.model_copy(update={key: respell(getattr(config, key), kinds)})


def game_marks(game: Game) -> dict[str, str | None]:
    """What a checkpoint records with each opponent that it met, to tell it from the same kind in another game.

    OpenSpiel's games share kinds such as `cfr`. Games with no mark are not told apart, which errs towards "met".
    """
    marks = {"game": getattr(game.environment, "spiel_name", "").partition("(")[0] or game.variant or None}
    return marks | ({"env": digest_of(full_name(game.config.name), game.config.options)} if game.label else {})


def rebuild_met(game: Game, met: Iterable[Mapping[str, Any]]) -> list[tuple[str, Opponent | FrozenModel]]:
    """Build, with their names, the opponents of a checkpoint that can play this game."""
    rebuilt, marks = [], game_marks(game)
    for entry in met:
        if all(len({entry.get(key), mark} - {None}) < 2 for key, mark in marks.items()):
            with suppress(InputError):
                config = OpponentConfig(name=entry["name"], kind=entry["kind"], options=entry["options"])
                rebuilt.append((config.name, build_opponent(game.environment, config, "")))
    return rebuilt


def spell_out(pool: _Pool) -> list[dict[str, Any]]:
    return [
        config.model_dump() | {"kind": config.kind or config.name, "options": opponent.model_dump(mode="json")}
        for config, opponent in pool
    ]


AnyOpponent = Opponent | FrozenModel
_MOST_ENDINGS = 100


class Overlap:
    """Whether training against one opponent means meeting another, however the two are spelled."""

    def __init__(self, game: Game, episodes: int) -> None:
        """`episodes` is the length of a held-out trial."""
        self._game, self._episodes, self._rules = game, episodes, game.environment(game.options)
        self._habits: dict[int, tuple[MixedOpponent, Any]] = {}

    def twins(self, heldout: Iterable[OpponentConfig], met: Sequence[tuple[str, AnyOpponent]]) -> dict[str, str]:
        """The held-out opponents that overlap any of those `met`, each with the name of the first that it does."""
        twins = {}
        for entry in heldout:
            if twin := next((name for name, other in met if self.meets(other, self._game.opponents[entry.name])), None):
                twins[entry.name] = twin
        return twins

    def meets(self, trained: AnyOpponent, heldout: AnyOpponent) -> bool:
        if isinstance(heldout, Switching):
            first, *later = heldout.parts(self._episodes)
            if all(self._same(first, part) for part in later):
                return self.meets(trained, first)
            # A switch that was never met is new, even between strategies that were.
            return isinstance(trained, Switching) and all(
                map(self.meets, trained.parts(trained.after + 1), (first, *later))
            )
        if isinstance(trained, Switching):
            return any(self.meets(part, heldout) for part in trained.parts(trained.after + 1))
        return any(self._same(*pair) for pair in product(_members(trained, heldout), _members(heldout, trained)))

    def _same(self, one: AnyOpponent, other: AnyOpponent) -> bool:
        if isinstance(one, ChatConfig) and isinstance(other, ChatConfig):
            is_alike = one.identity | {"persona": ""} == other.identity | {"persona": ""}
            return is_alike and not {*one.personas}.isdisjoint(other.personas)
        if isinstance(one, FrozenModel) or isinstance(other, FrozenModel):
            return isinstance(one, AgentConfig) and isinstance(other, AgentConfig) and one.digest == other.digest
        if type(one) is type(other) and one.overlaps(other):
            return True
        if self._rules.plays_alike(one, other) or self._rules.plays_alike(other, one):
            return True
        if isinstance(one, MixedOpponent) and isinstance(other, MixedOpponent):
            return (habit := self._habit(one)) is not None and habit == self._habit(other)
        return False

    def _habit(self, opponent: MixedOpponent) -> Any:
        """How likely the opponent makes each ending, after any last episode. None if those cannot be listed."""
        if id(opponent) not in self._habits:
            try:
                habit = self._list_chances(opponent)
            except Exception:  # As when it cannot play one of the seats.
                habit = None
            self._habits[id(opponent)] = opponent, habit  # Kept alive, so that no other gets its id.
        return self._habits[id(opponent)][1]

    def _list_chances(self, opponent: MixedOpponent) -> Any:
        """Odds in a seat that it never takes, or in a position that it never reaches, tell it from no other."""
        endings, seats = self._game.endings, self._game.seats
        if self._rules.seats == 1 or not 0 < len(endings) <= _MOST_ENDINGS:
            return None
        pasts = [(), *(ending.moves for ending in endings if opponent.remembers)]
        chances = [
            [round(ending.likelihood(opponent, seat, past), 9) for ending in endings for seat in seats]
            for past in pasts
        ]
        return chances[0] if chances.count(chances[0]) == len(chances) else chances


def _members(player: AnyOpponent, near: AnyOpponent) -> Sequence[AnyOpponent]:
    return list(player.members_near(near.model_dump(mode="json"))) if isinstance(player, Drawn) else [player]
