"""A strategy as all that it does: its move after each history, with the histories in the order of `library.place`."""

from collections.abc import Sequence
from functools import cache, lru_cache

from mage_pipeline.envs.games.dilemma.library import ROUNDS, read_table

Moves = str
"""A letter for each history. A shorter game's letters are the start of a longer one's."""
COMMON = """
AdaptiveTitForTat Alternator AntiTitForTat Appeaser BackStabber Bully Cooperator CyclerDC Defector EasyGo
FirstBySteinAndRapoport FoolMeOnce ForgetfulGrudger GeneralSoftGrudger GoByMajority GrudgerAlternator HardGoByMajority
HardTitForTat OnceBitten OppositeGrudger SlowTitForTwoTats2 SolutionB1 SpitefulTitForTat SuspiciousTitForTat Thumper
TitFor2Tats TwoTitsForTat WinShiftLoseStay Winner12 Winner21
"""
"""The library's strategies that turn up among the draws 0 to 2,999 of each family in the game's own pools."""


def of_machine(states: Sequence[tuple[str, int, int]], rounds: int) -> Moves:
    reached = [0]
    for history in range(2 ** (rounds - 1) - 1):
        reached += states[reached[history]][1:]
    return "".join([states[state][0] for state in reached])


@lru_cache(maxsize=1024)
def of_strategy(name: str, rounds: int) -> frozenset[Moves]:
    """What the library's strategy does with each tabulated seed. It is empty if the table lacks the strategy."""
    rows = (row[: 2**rounds - 1].tolist() for row in read_table().get(name, ()))
    return frozenset("".join(["CD"[defects] for defects in row]) for row in rows)


@cache
def rare_strategies() -> set[Moves]:
    """What the library's other strategies do, as far as a machine could do the same."""
    tabulated = {moves for name in read_table() if len(own := of_strategy(name, ROUNDS)) == 1 for moves in own}
    return tabulated.difference(*(of_strategy(name, ROUNDS) for name in COMMON.split()))


def branches(moves: Moves) -> tuple[Moves, Moves]:
    """How it goes on if the other player first cooperates, and if it first defects."""
    widths = [2**done for done in range(len(moves).bit_length() - 1)]
    return (
        "".join(moves[2 * width - 1 : 3 * width - 1] for width in widths),
        "".join(moves[3 * width - 1 : 4 * width - 1] for width in widths),
    )


@lru_cache(maxsize=4096)
def fewest_states(moves: Moves) -> int:
    """No smaller machine makes these moves, since histories after which they differ need states of their own."""
    futures, fewest = [int(move == "D") for move in moves], 0
    while futures:
        fewest, numbers = max(fewest, len({*futures})), dict[tuple[str, int, int], int]()
        # Each pass looks one round further ahead.
        ahead = zip(moves, futures[1::2], futures[2::2], strict=False)
        futures = [numbers.setdefault(future, len(numbers)) for future in ahead]
    return fewest
