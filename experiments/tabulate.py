"""Write the table of the Axelrod library's moves that ships with the dilemma. It takes about ten minutes."""

from itertools import product

import numpy as np
from axelrod import short_run_time_strategies
from numpy.typing import NDArray

from mage_pipeline.envs.games.dilemma.library import FILE, ROUNDS, SEEDS, LibraryPlayer, place


def tabulate(strategy: str, seed: int) -> NDArray[np.bool_]:
    defects = np.zeros(2**ROUNDS - 1, bool)
    for theirs in map("".join, product("CD", repeat=ROUNDS - 1)):
        player, own = LibraryPlayer(strategy, seed), ""
        for done in range(ROUNDS):
            own += player.reply(own, theirs[:done])
            defects[place(theirs[:done])] = own[-1] == "D"
    return defects


def main() -> None:
    table = {}
    for name in (strategy.__name__ for strategy in short_run_time_strategies):
        table[name] = [tabulate(name, seed) for seed in range(SEEDS if LibraryPlayer(name, 0).is_random else 1)]
    np.savez_compressed(FILE, allow_pickle=False, **table)


if __name__ == "__main__":
    main()
