"""The paper's own figures for MAGE (Yang et al., arXiv 2603.03680), which only its protocol can be set against."""

from mage_pipeline.config import Settings
from mage_pipeline.storage.rollouts import ALL

_PASS_AT_K = {
    "kuhn_poker": {ALL: 0.656, "cfr": 0.508, "cfr_greedy": 0.508},
    "tic_tac_toe": {"mcts_100": 0.672},
    "sokoban": {"two_boxes": 0.773, "one_box": 0.914, "three_boxes": 0.461},
    "alfworld": {"seen": 0.914, "unseen": 0.789},
    "webshop": {"test_goals": 1.0},
}
_KUHN_POOL = {"conservative": 0.3, "aggressive": 0.3, "intermediate": 0.4}


def follows_paper(settings: Settings) -> bool:
    return settings.trial.stop_on_success and not settings.trial.redeal


def papers_figures(settings: Settings) -> dict[tuple[str, str], float]:
    """The paper's Pass@k, by split and opponent, for the rows of our results that have a counterpart there."""
    known = _PASS_AT_K.get(settings.env.name.lower(), {}) if follows_paper(settings) else {}
    if settings.env.options.get("data", True) is None:  # Generated samples are not the paper's tasks.
        return {}
    figures = {}
    for split in ("train", "heldout"):
        pool = settings.population.pool(split)
        total = sum(entry.weight for entry in pool)
        if (
            ALL in known
            and {entry.kind: round(entry.weight / total, 9) for entry in pool if entry.weight} == _KUHN_POOL
        ):
            figures[split, ALL] = known[ALL]
        figures |= {(split, entry.name): known[entry.name] for entry in pool if entry.name in known}
    return figures
