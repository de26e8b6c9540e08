"""A match: whole trials between two entrants, with each deal played from each of the agent's seats."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

from mage_pipeline.core.players import Wrapper
from mage_pipeline.core.rollout import TooManyFailures, check_failures, play_trials, report_failures
from mage_pipeline.core.types import Decision, Matchup, Step, Trial, Turn, episodes_of
from mage_pipeline.engines import Engine
from mage_pipeline.engines.futures import Future
from mage_pipeline.envs.registry import BUILT_IN
from mage_pipeline.envs.seeds import derive, world_seed
from mage_pipeline.errors import MageError
from mage_pipeline.experiment import GameSetup
from mage_pipeline.experiment.trials import choose_sampling, load_player, model_player, with_extensions
from mage_pipeline.extensions.tools import offer_tools
from mage_pipeline.league.entrants import RECORD, Entrant
from mage_pipeline.prompts import Situation
from mage_pipeline.prompts.spec import AgentSpec
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.storage.files import digest_of, read_record
from mage_pipeline.storage.parquet import Count, Table

_RULES = {
    "env": {"options", "max_turns"},
    "trial": {"redeal"},
    "league": {"trials"},
    "evaluate": {"temperature", "top_p", "top_k", "seed"},
}


@dataclass(frozen=True)
class LeagueGame:
    """One episode between two entrants, from the first one's seat. Each deal is played from both seats."""

    deal: Count
    seat: Count
    episode: Count
    reward: float
    other_reward: float
    movers: Sequence[int]
    actions: Sequence[str]


LEAGUE_GAMES = Table("league_games", LeagueGame, ["deal", "seat", "episode"])


class BrokenEntrant(MageError):
    """An entrant has failed. The arguments are its id and what went wrong."""


def digest_rules(setup: GameSetup) -> str:
    """A digest of the rules of a match. Matches count only under the rules that they were played by."""
    settings = setup.settings
    own_game = None if settings.env.name.lower() in BUILT_IN else setup.game.digest
    role = setup.game.seats if len(setup.game.seats) == 1 else ()
    return digest_of(settings.model_dump(mode="json", include=_RULES), settings.evaluation_episodes, own_game, *role)


def play_match(setup: GameSetup, engine: Engine, first: Entrant, second: Entrant) -> list[LeagueGame]:
    # Each pairing has seeds of its own, so that the ratings may treat matches as independent.
    settings, place = setup.settings, ("league", digest_rules(setup), first.id, second.id)
    matchups = [
        Matchup(deal, trial, "train", second.name, seat, world, derive(*place, deal, seat), settings.env.name)
        for trial, (deal, seat) in enumerate(product(range(settings.league.trials), setup.game.seats))
        for world in [world_seed(*place, deal, evaluation=True)]
    ]
    own, other = (_EntrantPlayer(setup, engine, entrant) for entrant in (first, second))
    trials = [Trial(matchup, setup.game, own, other, head_to_head=True) for matchup in matchups]
    try:
        play_trials(trials, settings.evaluation_episodes)
        check_failures(trials, least_left=len(trials) // 2 + 2)
    except TooManyFailures as error:
        if not (failure := error.last.failure) or failure.culprit is None:
            raise
        culprit = first if failure.culprit == error.last.agent.number else second
        raise BrokenEntrant(culprit.id, failure.traceback[-500:]) from None
    report_failures(trials)
    lost = {trial.matchup.group for trial in trials if trial.failure}  # A deal counts in both seats or in none.
    return [
        LeagueGame(row.group, row.seat, row.episode, row.reward, row.other_reward or 0.0, row.movers, row.actions)
        for row in episodes_of(trials)
        if row.group not in lost
    ]


class _EntrantPlayer(Wrapper):
    """An entrant's player, whose errors are blamed on that entrant. A checkpoint plays by the spec that it stores."""

    def __init__(self, setup: GameSetup, engine: Engine, entrant: Entrant) -> None:
        self._id = entrant.id
        with self._blamed():
            if entrant.folder:
                read_record(entrant.folder / RECORD)  # It raises if that is damaged, or of a newer format.
                state = (checkpoint := Checkpoint(entrant.folder)).read_state()
                spec, sampling = AgentSpec.from_record(state.spec), choose_sampling(setup.settings, True)
                model = model_player(spec, engine, Weights(state.model, checkpoint), sampling)
                super().__init__(offer_tools(with_extensions(model), setup.game))
            else:
                super().__init__(load_player(setup, engine, entrant.opponent or entrant.name))

    def act(self, turns: Sequence[Turn]) -> Iterator[Decision | Future[Decision]]:
        with self._blamed():
            for decision in self.player.act(turns):
                if isinstance(decision, Future):
                    decision = Future(decision.arrival, self._blamed()(decision.result))
                yield decision

    def write_notes(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[list[Step]]:
        with self._blamed():
            return self.player.write_notes(situations, seeds)

    def reset(self) -> None:
        with self._blamed():
            self.player.reset()

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, MageError) else f"{type(error).__name__}: {error}"
            raise BrokenEntrant(self._id, reason[:500]) from error
