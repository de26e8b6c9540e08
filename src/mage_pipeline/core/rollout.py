"""The inner loop of MAGE: play an episode, reflect on it, and play again. The weights stay fixed throughout."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter, call
from queue import SimpleQueue

from mage_pipeline.core.match import Match
from mage_pipeline.core.types import Decision, Player, Seat, Step, Trial
from mage_pipeline.engines.futures import Future
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import MageError
from mage_pipeline.log import show_progress, warn

Runner = Callable[..., object]
"""Runs a step of the method with its arguments. The flows pass one that makes each step a cached Prefect task."""

_ARRIVALS_AT_ONCE = os.cpu_count() or 1
"""Enough for scripted players to search on every core, and so few that their next turns are soon on their way."""

_TRACEBACKS_SHOWN = 3


def play_trials(trials: Sequence[Trial], episodes: int, run: Runner = call) -> None:
    for episode in range(episodes):
        if episode > 0:
            run(write_notes, trials, episode)
        run(play_episode, trials, episode)


def play_episode(trials: Sequence[Trial], episode: int, batch_size: int | None = None) -> None:
    """Play that episode of each trial that goes on. Give the `batch_size` if these trials are only a part of it."""
    live, played = [trial for trial in trials if not trial.is_over], list[Match]()

    def on_end(match: Match) -> None:
        if match.failure:
            match.finish()
            check_failures(trials, batch_size)  # At once, since games that hang take long.
        else:
            played.append(match)

    scheduler = Scheduler(on_end)
    for trial in live:
        scheduler.add(Match(trial, episode))
    with fresh(seat.player for trial in live for seat in trial.seats):
        scheduler.play_out(f"Episode {episode + 1}")
    for match in played:  # Only now, so that an episode that was cut short can be played again.
        match.finish()


def write_notes(trials: Sequence[Trial], episode: int) -> None:
    """Each player that keeps notes writes one before that episode, in one batch for all its seats."""
    batches: dict[Player, list[tuple[Trial, Seat]]] = defaultdict(list)
    for trial in trials:
        for seat in trial.seats:
            if seat.memory.takes_notes and not trial.is_over:
                batches[seat.player].append((trial, seat))
    notes: list[tuple[tuple[Trial, Seat], list[Step]]] = []
    for player, batch in batches.items():
        situations = [seat.memory.looking_back() for _, seat in batch]
        seeds = [derive(seat.seed, episode, "reflect") for _, seat in batch]
        with fresh([player]):
            notes += zip(batch, player.write_notes(situations, seeds), strict=True)
    for (trial, seat), steps in notes:
        add_note(trial, seat, steps)


def add_note(trial: Trial, seat: Seat, steps: Sequence[Step]) -> None:
    for turn, step in enumerate(steps):
        trial.place(step, seat, "reflect", turn)
        step.anchor = f"<reflect>{turn or ''}"
    seat.add_steps(steps)


@contextmanager
def fresh(players: Iterable[Player]) -> Iterator[None]:
    """Within the block, nothing depends on what the players did before it. So it plays the same after a resume."""
    with ExitStack() as stack:
        for player in dict.fromkeys(players):
            player.reset()
            stack.callback(player.reset)
        yield


class Scheduler:
    """Plays many matches at once, so that each player answers its turns in batches.

    A player may answer later, as a server does. A match goes on as soon as its own answer is there.
    """

    def __init__(self, on_end: Callable[[Match], object]) -> None:
        self._on_end, self._agents = on_end, set[Player]()
        self._waiting: dict[Player, list[Match]] = defaultdict(list)
        self._arrived: SimpleQueue[tuple[Match, Future[Decision]]] = SimpleQueue()
        self._added = self._awaited = self._ended = self._moves = 0

    def add(self, match: Match) -> None:
        self._added += 1
        self._agents.add(match.trial.agent.player)
        self._queue(match)

    def play_out(self, title: str) -> None:
        while self._ended < self._added:
            # Opponents go first, so that the agent's turns in both seats make one batch.
            if not any(map(self._offer, sorted(self._waiting, key=self._agents.__contains__))):
                self._receive()
            show_progress(f"{title}, after {self._moves:,} moves. Games over", self._ended, self._added)

    def _offer(self, player: Player) -> bool:
        """Give the player as many of its turns as it takes now, and say whether it took any."""
        if not (size := player.batch_size(len(self._waiting[player]), more_to_come=self._awaited > 0)):
            return False
        waiting = sorted(self._waiting.pop(player), key=attrgetter("trial.matchup.trial"))
        if size < len(waiting):
            self._waiting[player] = waiting[size:]
        turns = [match.turn for match in waiting[:size] if match.turn]
        for match, decision in zip(waiting[:size], player.act(turns), strict=True):
            if isinstance(decision, Future):
                self._awaited += 1
                decision.when_done(partial(self._arrived.put, (match, decision)))
            else:
                self._apply(match, decision)
        return True

    def _receive(self) -> None:
        for _ in range(min(self._arrived.qsize(), _ARRIVALS_AT_ONCE) or 1):
            match, decision = self._arrived.get()
            self._awaited -= 1
            self._apply(match, decision.result())

    def _apply(self, match: Match, decision: Decision) -> None:
        match.apply(decision)
        self._moves += 1
        self._queue(match)

    def _queue(self, match: Match) -> None:
        if match.turn:
            self._waiting[match.mover.seat.player].append(match)
        else:
            self._ended += 1
            self._on_end(match)


class TooManyFailures(MageError):
    last: Trial


def check_failures(trials: Sequence[Trial], batch_size: int | None = None, least_left: int = 0) -> None:
    """Failed trials are dropped. Too many of them stop the run."""
    if not (failed := [trial for trial in trials if trial.failure]):
        return
    size, rate = batch_size or len(trials), failed[0].game.config.max_failure_rate
    if len(failed) > min(rate * size, size - least_left):
        names = ", ".join(dict.fromkeys(trial.matchup.opponent for trial in failed))
        error = TooManyFailures(
            f"{len(failed)} of {size} trials failed, against {names:.200}, and env.max_failure_rate is {rate:g}. "
            f"Finished work is kept.\n{_describe(failed)}"
        )
        error.last = failed[-1]
        raise error


def report_failures(trials: Sequence[Trial]) -> None:
    check_failures(trials)
    if failed := [trial for trial in trials if trial.failure]:
        warn(f"{len(failed)} of {len(trials)} trials failed, and are left out.\n{_describe(failed)}")


def _describe(failed: Sequence[Trial]) -> str:
    """The commonest tracebacks, each after a reply that came before it."""
    tracebacks = [(trial.failure.traceback, trial.agent.steps) for trial in failed if trial.failure]
    last = {text: steps[-1].reply for text, steps in tracebacks if steps}
    return "\n".join(
        f"The agent's last reply was {last[text][-200:]!r}.\n{text}" if text in last else text
        for text, _ in Counter(text for text, _ in tracebacks).most_common(_TRACEBACKS_SHOWN)
    )
