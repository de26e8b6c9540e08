"""Prints which NegMAS negotiators make up the field, and what each of them and the best possible buyer earn there."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import product
from random import Random
from statistics import fmean
from typing import Any

from bargaining import BUYER, STYLES, WORTH, Bargaining, Seller
from negotiators import FIELD, Negotiator

from mage_pipeline.envs import Opponent

NAMES = ["Aspiration", "BoulwareTB", "LinearTB", "ConcederTB", "TimeBased", "TimeBasedConceding", "Tough", "Hybrid"]
NAMES += [
    "TopFraction",
    "NaiveTitForTat",
    "SimpleTitForTat",
    "NiceTitForTat",
    "MiCRO",
    "FastMiCRO",
    "CAB",
    "CAR",
    "CAN",
]
NAMES += [f"{which}OfferOrientedTB" for which in ("First", "Last", "Best")]
NAMES += [
    f"{how}{what}FollowingTB" for how in ("Additive", "Multiplicative") for what in ("Pareto", "LastOffer", "First")
]
"""All that need no arguments, make offers, and never sell below their limit."""

_RNG = Random(0)
_PROBES = [[_RNG.randint(0, highest) for _ in range(4)] for highest in (3, 5, 7, 10) for _ in range(6)]
_PROBES += [sorted(_RNG.randint(0, 9) for _ in range(4)) for _ in range(24)]


def _new_game(seed: int = 0) -> Bargaining:
    (game := Bargaining()).reset(seed)
    return game


def habits(seller: Opponent) -> tuple[str, ...]:
    """How it answers each probe. Two sellers that answer all alike count as one."""
    games = [_new_game() for _ in _PROBES]
    for game, bids in zip(games, _PROBES, strict=True):
        for bid in bids:
            if not game.ending:
                game.step(f"offer {bid}")
                game.step(seller.act(game, _RNG, ()))
    return tuple(game.recap(BUYER) for game in games)


def generated() -> Iterator[Seller]:
    """Every seller that training can draw."""
    spreads: list[Any] = [*STYLES.values()]
    values = (own.get("one_of") or range(own["between"][0], own["between"][1] + 1) for own in spreads)
    return (Seller(**dict(zip(STYLES, chosen, strict=True))) for chosen in product(*values))


def choose_field() -> dict[str, list[int]]:
    known, field = {*map(habits, generated())}, dict[str, list[int]]()
    for name, limit in product(NAMES, range(1, 8)):
        if (own := habits(Negotiator(name=name, limit=limit))) not in known:
            known.add(own)
            field.setdefault(name, []).append(limit)
    return field


def meet(buyer: Opponent, seller: Opponent, seed: int) -> float:
    game = _new_game(seed)
    while (seat := game.to_move()) is not None:
        game.step((buyer, seller)[seat].act(game, _RNG, ()))
    return game.score(BUYER)


def best_known(seller: Negotiator, game: Bargaining, best: float = 0) -> float:
    """The most that a buyer gets who knows the seller, and its luck too."""
    if game.to_move() is None or best == WORTH - seller.limit:
        return max(best, game.score(BUYER))
    for action in game.legal_actions() if game.to_move() == BUYER else [seller.act(game, _RNG, ())]:
        (after := deepcopy(game)).step(action)
        if not (after.is_last_word and not after.ending and WORTH - after.offers[-1] <= best):
            best = best_known(seller, after, best)
    return best


if __name__ == "__main__":
    print("The field:", choose_field())
    sellers = [Negotiator(name=name, limit=limit) for name, limits in FIELD.items() for limit in limits]
    for name in NAMES:
        buyer = Negotiator(name=name, limit=WORTH - 1)
        print(f"{fmean(meet(buyer, seller, seed) for seller in sellers for seed in range(8)):.2f}  {name}")
    print(f"{fmean(best_known(seller, _new_game()) for seller in sellers):.2f}  with each seller known")
