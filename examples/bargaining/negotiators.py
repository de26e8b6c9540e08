"""The negotiators of NegMAS (Mohammad et al., 2020) as held-out sellers, played by that library's own code."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, ClassVar

import negmas
import numpy as np
from bargaining import BUYER, SELLER, WORTH, Bargaining

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs import Move, Opponent

FIELD = {
    "Aspiration": [1],
    "LinearTB": [3, 4, 7],
    "ConcederTB": [1, 4, 5],
    "Hybrid": [1, 7],
    "TopFraction": [1],
    "NaiveTitForTat": [1, 2, 3, 5, 7],
    "NiceTitForTat": [1, 2, 5, 6, 7],
}
"""Each negotiator, with the limits at which it plays like no other here and no generated seller. See field.py."""


class Negotiator(Opponent):
    """An opponent keeps no state, so for each move, the library runs the meeting again from its start."""

    name: str = "Aspiration"
    limit: int = 4

    def act(self, game: Bargaining, rng: random.Random, earlier: Sequence[Sequence[Move]]) -> str:
        action = _next_move(self.name, self.limit, game.options.rounds, game.seed, tuple(game.offers))
        return action if action in game.legal_actions() else "leave" if game.to_move() == SELLER else "offer 0"


class _Replay(negmas.SAONegotiator):  # type: ignore[misc]
    """Makes the other side's offers, and leaves when it has none left."""

    def __init__(self, offers: Sequence[int]) -> None:
        super().__init__()
        self._offers = iter(offers)

    def respond(self, state: Any, source: Any = None) -> Any:
        return negmas.ResponseType.REJECT_OFFER

    def propose(self, state: Any, dest: Any = None) -> Any:
        return next(((price,) for price in self._offers), None)


@lru_cache(maxsize=100_000)
def _next_move(name: str, limit: int, rounds: int, seed: int, offers: tuple[int, ...]) -> str:
    def utility(price: float) -> float:
        return (WORTH - price, price)[seat] / WORTH

    seat = len(offers) % 2
    with _seeded(seed):
        meeting = negmas.SAOMechanism(issues=[negmas.make_issue((0, WORTH), "price")], n_steps=rounds)
        worst = utility(limit) - 0.5 / WORTH  # A deal at its limit is a little better than none.
        wishes = negmas.MappingUtilityFunction(
            lambda deal: utility(deal[0]), outcome_space=meeting.outcome_space, reserved_value=worst
        )
        own = getattr(negmas.sao.negotiators, f"{name}Negotiator")(ufun=wishes)
        for player in (own, _Replay(offers[1 - seat :: 2]))[:: 1 if seat == BUYER else -1]:
            meeting.add(player)
        meeting.run()
    made = tuple(price for _, (price,) in meeting.trace)
    if made[: len(offers)] != offers:
        raise RuntimeError(f"{name} played otherwise when its meeting was run again.")
    return f"offer {made[len(offers)]}" if made[len(offers) :] else "accept" if meeting.agreement else "leave"


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The library draws from the global generators."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class WithNegmas(Bargaining):
    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {**Bargaining.opponents, "negmas": Negotiator}
    heldout_pool = tuple(
        OpponentConfig(name=f"{name}_{limit}", kind="negmas", options={"name": name, "limit": limit})
        for name, limits in FIELD.items()
        for limit in limits
    )
