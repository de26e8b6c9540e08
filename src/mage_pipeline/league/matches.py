"""A match: whole trials between two entrants, with each deal played from each of the agent's seats."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from mage_pipeline.engines import Engine
from mage_pipeline.engines.futures import Later
from mage_pipeline.envs.registry import BUILT_IN
from mage_pipeline.envs.seeds import derive, world_seed
from mage_pipeline.errors import MageError
from mage_pipeline.league.entrants import RECORD, Entrant
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.rollout.failures import TooManyFailures, check_failures, review_failures
from mage_pipeline.rollout.lineup import choose_sampling, load_model_player, load_player
from mage_pipeline.rollout.players import Decision, Player, Turn
from mage_pipeline.rollout.prompts import Situation
from mage_pipeline.rollout.spec import AgentSpec
from mage_pipeline.rollout.trials import Referee, head_to_head, play_trials
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.storage.files import digest_of, read_record
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import LeagueGame, Matchup, Reply

_RULES = {
    "env": {"options", "max_turns"},
    "trial": {"redeal"},
    "league": {"trials"},
    "evaluate": {"temperature", "top_p", "top_k", "seed"},
}


class BrokenEntrant(MageError):
    """An entrant has failed. The arguments are its id and what went wrong."""


def digest_rules(experiment: Experiment) -> str:
    """A digest of the rules of a match. Matches count only under the rules that they were played by."""
    settings = experiment.settings
    own_game = None if settings.env.name.lower() in BUILT_IN else experiment.game.digest
    role = experiment.game.seats if len(experiment.game.seats) == 1 else ()
    return digest_of(settings.model_dump(mode="json", include=_RULES), settings.evaluation_episodes, own_game, *role)


def play_match(experiment: Experiment, engine: Engine, first: Entrant, second: Entrant) -> list[LeagueGame]:
    # Each pairing has seeds of its own, so that the ratings may treat matches as independent.
    settings, place = experiment.settings, ("league", digest_rules(experiment), first.id, second.id)
    matchups = [
        Matchup(deal, trial, "train", second.name, seat, world, derive(*place, deal, seat), settings.env.name)
        for trial, (deal, seat) in enumerate(product(range(settings.league.trials), experiment.game.seats))
        for world in [world_seed(*place, deal, evaluation=True)]
    ]
    own, other = (_EntrantPlayer(experiment, engine, entrant) for entrant in (first, second))
    referee = Referee(experiment.game, own, lambda _: other, opponent_seed=head_to_head)
    try:
        rollouts = play_trials(referee, Rollouts(matchups), settings.evaluation_episodes)
        check_failures(rollouts.failures, len(matchups), settings.env, least_left=len(matchups) // 2 + 2)
    except TooManyFailures as error:
        if error.last.culprit is None:
            raise
        culprit = first if error.last.culprit == matchups[error.last.trial].seat else second
        raise BrokenEntrant(culprit.id, error.last.traceback[-500:]) from None
    review_failures(rollouts, settings.env)
    lost = {matchups[failure.trial].group for failure in rollouts.failures}  # A deal counts in both seats or in none.
    return [
        LeagueGame(row.group, row.seat, row.episode, row.reward, row.other_reward or 0.0, row.movers, row.actions)
        for row in rollouts.episodes
        if row.group not in lost
    ]


class _EntrantPlayer(Player):
    """An entrant's player, whose errors are blamed on that entrant. A checkpoint plays by the spec that it stores."""

    def __init__(self, experiment: Experiment, engine: Engine, entrant: Entrant) -> None:
        self._id = entrant.id
        with self._blamed():
            if entrant.folder:
                read_record(entrant.folder / RECORD)  # It raises if that is damaged, or of a newer format.
                state = (checkpoint := Checkpoint(entrant.folder)).read_state()
                spec, sampling = AgentSpec.from_record(state.manner), choose_sampling(experiment.settings, True)
                self._player: Player = load_model_player(spec, engine, Weights(state.model, checkpoint), sampling)
            else:
                self._player = load_player(experiment, engine, entrant.opponent or entrant.name)
        self.spec, self.observes = self._player.spec, self._player.observes

    def act(self, turns: Sequence[Turn]) -> Iterator[Decision | Later[Decision]]:
        with self._blamed():
            for decision in self._player.act(turns):
                yield (
                    Later(decision.arrival, self._blamed()(decision.result))
                    if isinstance(decision, Later)
                    else decision
                )

    def due(self, waiting: int, more_to_come: bool) -> int:
        return self._player.due(waiting, more_to_come)

    def rest(self) -> None:
        self._player.rest()

    def write_notes(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[list[Reply]]:
        with self._blamed():
            return self._player.write_notes(situations, seeds)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, MageError) else f"{type(error).__name__}: {error}"
            raise BrokenEntrant(self._id, reason[:500]) from error
