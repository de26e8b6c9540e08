"""The controls that tell adaptation from luck, and from skill that needs no memory."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import islice

from mage_pipeline.config.sections import ChatConfig, FrozenModel
from mage_pipeline.core.types import Matchup, Trial
from mage_pipeline.envs.base import Opponent
from mage_pipeline.envs.composite import is_drawn, persona_of, playing
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.seeds import derive
from mage_pipeline.evaluation.bounds import Yardsticks
from mage_pipeline.experiment import GameSetup
from mage_pipeline.experiment.trials import PlayerRef
from mage_pipeline.prompts import PastEpisode
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.storage.files import digest_path, read_record

MEMORY_CONTROLS = ("no_memory", "swapped")
_MOST_LENDERS = 12


def choose_controls(setup: GameSetup, agent: PlayerRef) -> dict[str, PlayerRef]:
    """Who plays in each control that applies to the agent."""
    has_random = "random" in setup.game.environment.opponents or setup.game.lists_actions()
    controls: dict[str, PlayerRef] = {"random": None} if has_random else {}
    if isinstance(agent, Weights) and agent.checkpoint:
        controls |= {name: Weights(agent.model, past) for name, past in _earlier_selves(agent.checkpoint).items()}
    if isinstance(agent, Weights) or isinstance(agent and setup.game.opponent(agent, ""), FrozenModel):
        controls |= dict.fromkeys(memory_controls(setup), agent)
    return controls


def memory_controls(setup: GameSetup) -> list[str]:
    if setup.spec.memory == "none" or setup.settings.evaluation_episodes == 1:
        return []
    entries = (*setup.pool("train"), *setup.pool("heldout"))
    first, *others = (setup.game.opponents[entry.name] for entry in entries)
    # A lone family lends from its other draws, and a game for one from its other tasks.
    has_more = setup.settings.evaluate.trials >= 2 * len(setup.game.seats)
    is_family = len(first.personas) > 1 if isinstance(first, ChatConfig) else is_drawn(first)
    varies = has_more and (is_family or setup.game.environment.seats == 1)
    return ["no_memory", "swapped"] if varies or any(other != first for other in others) else ["no_memory"]


def _earlier_selves(checkpoint: Checkpoint) -> dict[str, Checkpoint | None]:
    """The agent before training, by the name of each control. None is the base model, and one not kept is left out."""
    run, adapted = checkpoint.folder.parent, any("init_adapter" in step for step in checkpoint.read_state().origin)
    record = read_record(run / "run.json") if (run / "start").is_dir() and (run / "run.json").exists() else None
    if not record or digest_path(checkpoint.folder) not in record["checkpoints"].values():
        return {} if adapted else {"base": None}
    start = Checkpoint(run / "start")
    if "train.resume_from" in record["digests"]:
        return {"resumed": start} if adapted else {"base": None, "resumed": start}
    selves: dict[str, Checkpoint | None] = {"base": None}
    if "train.init_adapter" in record["digests"]:
        initial = start.initial if record["warmed_up"] else start
        selves = {"base": initial} if initial.folder.exists() else {}
    return selves | ({"warmup": start} if record["warmed_up"] else {})


def injected_memories(setup: GameSetup, control: str, played: Sequence[Trial]) -> list[list[PastEpisode]]:
    """For each of the trials that the agent has played, the memory that the control gives it in place of its own.

    `no_memory` gives a blank one. `swapped` gives that of the trial's counterpart, in the same seat, against another
    opponent, or where the pools have no other, that of another trial.
    """
    if control == "no_memory":
        return [[] for _ in played]
    by_opponent: dict[str, list[Matchup]] = defaultdict(list)
    for trial in played:
        by_opponent[trial.matchup.opponent].append(trial.matchup)
    pasts, swapped = {trial.matchup: trial.agent.memory.episodes for trial in played}, {}
    for name, lenders in choose_lenders(setup).items():
        for index, matchup in enumerate(own := by_opponent[name]):
            if lenders:  # Seats alternate, so the lender changes only after each round of them.
                lender = by_opponent[lenders[index // len(setup.game.seats) % len(lenders)]][index]
            else:
                lender = _other_draw(setup.game, own, index)
            swapped[matchup] = pasts[lender]
    return [swapped[trial.matchup] for trial in played]


def _other_draw(game: Game, trials: Sequence[Matchup], index: int) -> Matchup:
    """The next trial in the same seat whose opponent was drawn otherwise. If none soon is, just the next."""

    def drawn(matchup: Matchup) -> Opponent | str | None:
        if isinstance(script := game.opponents[matchup.opponent], ChatConfig):
            return persona_of(script, matchup.world_seed)
        return playing(script, matchup.world_seed, 0) if isinstance(script, Opponent) else None

    following = (trials[(index + step) % len(trials)] for step in range(1, len(trials)))
    alike = [*islice((other for other in following if other.seat == trials[index].seat), _MOST_LENDERS)]
    own = drawn(trials[index])
    return next((other for other in alike if drawn(other) != own), alike[0])


def choose_lenders(setup: GameSetup) -> dict[str, list[str]]:
    """For each opponent, the others that call for a different answer, or if that is unknown, all that differ.

    Training opponents come first, since the agent has learned to read its notes on those.
    """
    differ = cache(Yardsticks(setup).call_for_different_answers)
    train, heldout = ([entry.name for entry in setup.pool(split)] for split in ("train", "heldout"))

    def candidates(name: str, pool: list[str]) -> list[str]:
        """The pool's opponents that differ from `name`. Of a large pool, only a few, from a random place on."""
        start = derive("lenders", name) % len(pool) if len(pool) > _MOST_LENDERS else 0
        around = (pool[(start + step) % len(pool)] for step in range(len(pool)))
        unlike = (other for other in around if setup.game.opponents[other] != setup.game.opponents[name])
        return list(islice(unlike, _MOST_LENDERS))

    def lenders(name: str) -> list[str]:
        pools = [candidates(name, pool) for pool in (train, heldout)]
        for pool in pools:
            if proven := [other for other in pool if differ(*sorted((name, other)))]:
                return proven
        return pools[0] or pools[1]

    return {name: lenders(name) for name in train + heldout}
