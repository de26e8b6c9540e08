"""Ratings in the game's own units: the least-squares fit of `rating - rating = margin` to all matches at once.

A fit to wins and losses, such as Elo's, would favour a poker player who wins many small pots and loses the large ones.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.linalg import pinv
from scipy.sparse.csgraph import connected_components

from mage_pipeline.evaluation.intervals import TAIL, Estimate, Interval, weighted_sum

ROUNDING = 1e-9


class Ratings:
    def __init__(
        self,
        margins: Mapping[tuple[str, str], Estimate],
        anchor: str,
        shared: Mapping[tuple[str, str], Estimate] | None = None,
    ) -> None:
        """`margins` says by how much the first of each pair beat the second.

        Where both can gain, `shared` is the mean of each pair's rewards, and a rating includes a player's part in it.
        """
        pairs, players = sorted(margins), sorted({anchor, *(player for pair in margins for player in pair)})
        design = np.array(
            [[(player == first) - (player == second) for player in players] for first, second in pairs], float
        )
        design = design.reshape(len(pairs), len(players))
        groups = dict(zip(players, connected_components(design.T @ design != 0)[1], strict=True))
        self.anchor, self._estimates, weights = anchor, [margins[pair] for pair in pairs], pinv(design)
        if shared:
            self._estimates += [shared[pair] for pair in pairs]
            weights = np.hstack([weights, pinv(np.abs(design))])
        self._weights = {
            player: row for player, row in zip(players, weights, strict=True) if groups[player] == groups[anchor]
        }
        """A rating is a weighted sum of the estimates. Only players that matches link to the anchor have one."""

    def __contains__(self, player: object) -> bool:
        return player in self._weights

    def of(self, player: str) -> Interval:
        return self.lead(player, self.anchor).interval()

    def lead(self, player: str, other: str) -> Estimate:
        weights = self._weights[player] - self._weights[other]
        return weighted_sum(zip(weights.tolist(), self._estimates, strict=True))


def judge(ratings: Ratings, incumbent: str, challengers: Sequence[str]) -> tuple[dict[str, Interval], str | None]:
    """Each challenger's lead, and the best of those whose lead is certain. The intervals widen with their number."""
    leads = {name: ratings.lead(name, incumbent).interval(TAIL / len(challengers)) for name in challengers}
    ahead = [name for name in challengers if leads[name].low > ROUNDING]
    return leads, max(ahead, key=lambda name: leads[name].value, default=None)
