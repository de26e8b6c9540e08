"""A match: whole trials between two entrants, with each deal played from both seats."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from mage_pipeline.envs.registry import BUILT_IN
from mage_pipeline.errors import MageError
from mage_pipeline.experiment import Experiment
from mage_pipeline.files import digest_of, read_record
from mage_pipeline.league.entrants import RECORD, Entrant
from mage_pipeline.models.checkpoint import CheckpointState
from mage_pipeline.rollout.agents import Relay, seat_checkpoint
from mage_pipeline.rollout.chat_player import seat_opponent
from mage_pipeline.rollout.duel import Duel, Side, from_the_other_seat
from mage_pipeline.rollout.faults import TooManyFailures, check_failures, review_failures
from mage_pipeline.rollout.manner import in_manner
from mage_pipeline.rollout.players import Player
from mage_pipeline.seeds import derive, world_seed
from mage_pipeline.tables import LeagueGame, Matchup


class BrokenEntrant(MageError):
    """Its arguments are the entrant's id and what went wrong."""


def digest_rules(experiment: Experiment) -> str:
    """Matches count only under the rules that they were played by."""
    settings = experiment.settings
    rules = settings.model_dump(
        mode="json",
        include={
            "env": {"options", "max_turns"},
            "trial": {"redeal"},
            "league": {"trials"},
            "evaluate": {"temperature", "top_p", "top_k", "seed"},
        },
    )
    own_game = None if settings.env.name.lower() in BUILT_IN else experiment.digests["env.name"]
    return digest_of(rules, settings.evaluation_episodes, own_game)


def play_match(experiment: Experiment, first: Entrant, second: Entrant, relay: Relay = None) -> list[LeagueGame]:
    # Each pairing has seeds of its own, so that the ratings may treat matches as independent.
    place = ("league", digest_rules(experiment), first.id, second.id)
    matchups = [
        Matchup(
            deal,
            2 * deal + seat,
            "train",
            second.name,
            seat,
            world_seed(*place, deal, evaluation=True),
            derive(*place, deal, seat),
        )
        for deal in range(experiment.settings.league.trials)
        for seat in (0, 1)
    ]
    duel = Duel(
        experiment,
        _side(experiment, first, matchups, relay),
        _side(experiment, second, from_the_other_seat(matchups), relay),
    )
    games = []
    try:
        for number in range(experiment.settings.evaluation_episodes):
            for side in (duel.first, duel.second) if number else ():
                side.reflect()
            games += [
                LeagueGame(own.group, own.seat, own.episode, own.reward, other.reward, own.movers, own.actions)
                for own, other in zip(*duel.play(), strict=True)
            ]
        lost = {failure.trial // 2 for failure in duel.first.trials.failures}  # A deal counts in both seats or in none.
        check_failures(duel.first.trials.failures, len(matchups), experiment.settings.env, len(matchups) // 2 + 2)
    except TooManyFailures:
        failure = duel.first.trials.failures[-1]
        if failure.culprit is None:
            raise
        culprit = first if failure.culprit == matchups[failure.trial].seat else second
        raise BrokenEntrant(culprit.id, failure.traceback[-500:]) from None
    review_failures(duel.first.trials.failures, matchups, experiment.settings.env, by_opponent=False)
    return [game for game in games if game.deal not in lost]


def _side(experiment: Experiment, entrant: Entrant, matchups: Sequence[Matchup], relay: Relay) -> Side:
    with _blaming(entrant):
        if entrant.folder:
            read_record(entrant.folder / RECORD)  # It raises if that is damaged, or of a newer format.
            state = CheckpointState.read(entrant.folder)
            experiment = in_manner(experiment, state.manner)
            player: Player = seat_checkpoint(experiment, state.model, entrant.folder, relay=relay)
        else:
            player = seat_opponent(experiment, entrant.name, experiment.player(entrant.name, "league.players"))
    return Side(player, experiment.settings.trial, matchups, partial(_blaming, entrant))


@contextmanager
def _blaming(entrant: Entrant) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, MageError) else f"{type(error).__name__}: {error}"
        raise BrokenEntrant(entrant.id, reason[:500]) from error
