"""The controls that tell adaptation from luck, and from skill that needs no memory."""

from collections import defaultdict
from functools import cache
from itertools import islice

from mage_pipeline.evaluation.bounds import Yardsticks
from mage_pipeline.experiment import Experiment
from mage_pipeline.rollout.faults import Guard
from mage_pipeline.rollout.trial import Trial, Trials
from mage_pipeline.seeds import derive
from mage_pipeline.tables import LentMemory

_MOST_LENDERS = 12


def can_play_at_random(experiment: Experiment) -> bool:
    def lists_actions(seed: int) -> bool | None:
        return Guard(experiment.settings.env.timeout).call(lambda: bool(experiment.new_game(seed).legal_actions()))

    experiment.prepare_data()
    return "random" in experiment.game.opponents or next(
        (each for each in map(lists_actions, range(3)) if each is not None), False
    )


def memory_controls(experiment: Experiment) -> list[str]:
    settings = experiment.settings
    if settings.trial.memory == "none" or settings.evaluation_episodes == 1:
        return []
    first, *others = (
        experiment.opponents[each.name] for each in (*experiment.pool("train"), *experiment.pool("heldout"))
    )
    return ["no_memory", "swapped"] if any(other != first for other in others) else ["no_memory"]


def lend_memories(experiment: Experiment, control: str, played: Trials) -> list[LentMemory]:
    """For `swapped`, each trial gets the memory of its counterpart, in the same seat, against another opponent."""
    if control == "no_memory":
        return []
    by_opponent: dict[str, list[Trial]] = defaultdict(list)
    for trial in played:
        by_opponent[trial.matchup.opponent].append(trial)
    lent, uncapped = [], experiment.settings.trial.model_copy(update={"max_memories": None})
    for name, lenders in choose_lenders(experiment).items():
        for index, trial in enumerate(by_opponent[name]):
            # Seats alternate, so the lender changes only after each round of them.
            lender = by_opponent[lenders[index // len(experiment.seats) % len(lenders)]][index]
            lent += [LentMemory(trial.matchup.trial, *entry) for entry in lender.memory(uncapped)]
    return lent


def choose_lenders(experiment: Experiment) -> dict[str, list[str]]:
    """For each opponent, those that call for another answer; where that is unknown, all that are set differently.

    Training opponents come first, since the agent has learned to read its notes on those.
    """
    differ = cache(Yardsticks(experiment).call_for_different_answers)
    train, heldout = ([each.name for each in experiment.pool(split)] for split in ("train", "heldout"))

    def candidates(name: str, pool: list[str]) -> list[str]:
        """Of a large pool, a few that follow one another from a random place."""
        start = derive("lenders", name) % len(pool) if len(pool) > _MOST_LENDERS else 0
        around = (pool[(start + step) % len(pool)] for step in range(len(pool)))
        unlike = (each for each in around if experiment.opponents[each] != experiment.opponents[name])
        return list(islice(unlike, _MOST_LENDERS))

    def lenders(name: str) -> list[str]:
        pools = [candidates(name, pool) for pool in (train, heldout)]
        for pool in pools:
            if proven := [other for other in pool if differ(*sorted((name, other)))]:
                return proven
        return pools[0] or pools[1]

    return {name: lenders(name) for name in train + heldout}
