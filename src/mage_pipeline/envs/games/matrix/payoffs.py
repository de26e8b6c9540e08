"""The payoff tables: five classics, and generated ones that are unlike them all."""

from functools import cache
from itertools import product
from random import Random

from mage_pipeline.envs.seeds import suits

ACTIONS = "AB"
OUTCOMES = ("AA", "AB", "BA", "BB")
"""A round from one player's side: its own action, and then the other's."""
HIGHEST = 5

Payoffs = tuple[int, ...]
"""What each of the `OUTCOMES` pays one player."""

CLASSICS: dict[str, tuple[Payoffs, Payoffs]] = {
    "stag_hunt": ((4, 0, 3, 2), (4, 0, 3, 2)),
    "chicken": ((3, 1, 4, 0), (3, 1, 4, 0)),
    "battle_of_the_sexes": ((3, 0, 0, 2), (2, 0, 0, 3)),
    "matching_pennies": ((4, 0, 0, 4), (0, 4, 4, 0)),
    "prisoners_dilemma": ((3, 0, 5, 1), (3, 0, 5, 1)),
}


def shape(payoffs: Payoffs) -> Payoffs:
    """How the payoffs rank the outcomes, whichever action of each player is called A."""
    ranks = [sorted({*payoffs}).index(payoff) for payoff in payoffs]
    return min(tuple(ranks[place ^ swap] for place in range(4)) for swap in range(4))


@cache
def unlike_classics() -> list[Payoffs]:
    """Every table that ranks the outcomes as no player of a classic does. One that pays all alike is no game."""
    taken = {shape(payoffs) for classic in CLASSICS.values() for payoffs in classic} | {(0, 0, 0, 0)}
    return [payoffs for payoffs in product(range(HIGHEST + 1), repeat=4) if shape(payoffs) not in taken]


def generate(seed: int) -> tuple[Payoffs, Payoffs]:
    rng = Random(seed)
    while True:
        first, second = rng.choices(unlike_classics(), k=2)
        if suits(seed, sorted((first, second))):
            return first, second
