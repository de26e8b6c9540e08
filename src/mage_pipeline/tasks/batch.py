"""The steps of the method as cached tasks. Only here are trials turned into tables, and back."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from operator import attrgetter
from statistics import fmean
from typing import Any, Self

from prefect import Task, task

from mage_pipeline.core import iteration, rollout
from mage_pipeline.core.credit import Credit
from mage_pipeline.core.rollout import check_failures, play_trials
from mage_pipeline.core.types import Episode, Failure, Matchup, Metrics, Seat, Step, Trial, steps_of
from mage_pipeline.envs import Move
from mage_pipeline.evaluation.evaluate import Memories, inject
from mage_pipeline.experiment.trials import PlayerRef, new_trials
from mage_pipeline.extensions.amem import LinkedNotes
from mage_pipeline.extensions.bank import Bank
from mage_pipeline.prompts import Phase
from mage_pipeline.storage.checkpoint import Checkpoint, Stateful, load_parts, save_parts
from mage_pipeline.storage.files import digest_of, read_json, write_json
from mage_pipeline.tables import EPISODES, FAILURES, STEPS, dropped
from mage_pipeline.tasks.run import CACHED_FOLDER, Run, Saved, content, write_folder

_OPPONENT_EPISODES = replace(EPISODES, name="opponent_episodes")
_OPPONENT_NOTES = replace(STEPS, name="opponent_notes")


class Batch:
    """Trials on their way through tasks.

    A task that runs in this process works on the trials themselves, and saves what it has added. If its result comes
    from the cache or from a worker, the trials take that from its folder.
    """

    def __init__(
        self,
        run: Run,
        label: str,
        agent: PlayerRef,
        matchups: Sequence[Matchup],
        *,
        evaluating: bool = False,
        game: str | None = None,
        memories: Memories = (),
    ) -> None:
        """It is of one `game`, or of all that are trained on. `memories` are injected."""
        self.run, self.label, self.saved, self.size = run, label, list[Saved](), len(matchups)
        self._agent, self._matchups, self._evaluating, self._game = agent, matchups, evaluating, game
        self.digest = digest_of(content(agent), [*map(vars, matchups)], evaluating, game, memories)
        self.seconds = Metrics()
        self._pasts: list[Any] = []
        self._done, self._ran_here = set[str](), set[str]()
        inject(self.trials, memories)

    @cached_property
    def trials(self) -> list[Trial]:
        experiment = self.run.experiment
        games = experiment.trained_games if self._game is None else [experiment.setup(self._game)]
        trials = new_trials(games, self.run.engine, self._agent, self._matchups, self._evaluating)
        for trial, past in zip(trials, self._pasts, strict=False):
            agent, opponent = trial.agent.memory, trial.opponent.memory
            trial.moves, agent.episodes, agent.is_injected, opponent.episodes = past
        return trials

    def play(self) -> Self:
        settings = self.run.experiment.settings
        episodes = settings.evaluation_episodes if self._evaluating else settings.trial.episodes
        play_trials(self.trials, episodes, self.run_as_task)
        return self

    def run_as_task(self, step: Callable[..., None], trials: Sequence[Trial], argument: Any) -> None:
        """The core's `Runner`."""
        if step is rollout.play_episode:
            self._on_workers(play_episode, argument, "play")
        elif step is iteration.assign_credit:
            saved = assign_credit(self.run, self, self.saved, argument.state_dict(), [argument])
            self.take("assign_credit", [saved], [argument, _Advantages(trials)])
        elif any(seat.memory.takes_notes for trial in trials for seat in trial.seats):
            self._on_workers(synthesize_reflections, argument, "reflect")

    def advance(self, name: str, after: Sequence[Saved], work: Callable[[], None], parts: Sequence[Stateful]) -> Saved:
        """Within a task: do its work, unless an earlier try has, and save the parts that it changes."""
        if name not in self._ran_here:
            work()
            self._ran_here.add(name)
        return write_folder(
            self.run, lambda folder: write_json(folder / "parts.json", save_parts(folder, parts)), after
        )

    def take(self, name: str, saved: Sequence[Saved], parts: Sequence[Stateful]) -> None:
        """After a task: take on its results."""
        self.saved, metric = list(saved), f"seconds/{name.partition(' ')[0]}"
        self.seconds[metric] = self.seconds.get(metric, 0) + fmean(own.seconds for own in saved)
        if parts and name not in self._ran_here:
            for own in saved:
                load_parts(own.folder, read_json(own.folder / "parts.json"), parts)

    def _on_workers(self, step: Task[..., Saved], episode: int, phase: Phase) -> None:
        if (name := f"{step.name} {episode}") in self._done:  # It was played during the last update.
            return
        shards = [self] if self.run.workers.source is self.run.experiment else self._shards()
        calls = [{"run": shard.run, "batch": shard, "after": self.saved, "episode": episode} for shard in shards]
        self.take(name, self.run.workers.map(step, calls), [_Rows(self.trials, episode, phase)])
        self._done.add(name)
        check_failures(self.trials)

    def _shards(self) -> list["Batch"]:
        """For each worker, a run of whole groups. It gets their moves and memories, and seats its own players."""
        (source, engines, _), groups, shards = self.run.workers, 1 + self._matchups[-1].group, []
        for number, engine in enumerate(engines):
            own = [t for t in self.trials if t.matchup.group * len(engines) // groups == number and not t.is_over]
            shards.append(shard := copy(self))
            del shard.trials
            shard.run, shard.digest = (
                Run(source, engine, self.run.key, self.run.folder),
                f"{self.digest}-{number}-{len(engines)}",
            )
            shard._matchups, shard._ran_here = [trial.matchup for trial in own], set()
            shard._pasts = [
                (t.moves, t.agent.memory.episodes, t.agent.memory.is_injected, t.opponent.memory.episodes) for t in own
            ]
        return shards


@task(task_run_name="{batch.label}: play episode {episode}", **CACHED_FOLDER)
def play_episode(run: Run, batch: Batch, after: Sequence[Saved], episode: int) -> Saved:
    work = partial(rollout.play_episode, batch.trials, episode, batch.size)
    return batch.advance(f"play_episode {episode}", after, work, [_Rows(batch.trials, episode, "play")])


@task(task_run_name="{batch.label}: reflect before episode {episode}", **CACHED_FOLDER)
def synthesize_reflections(run: Run, batch: Batch, after: Sequence[Saved], episode: int) -> Saved:
    work = partial(rollout.write_notes, batch.trials, episode)
    return batch.advance(f"synthesize_reflections {episode}", after, work, [_Rows(batch.trials, episode, "reflect")])


@task(task_run_name="{batch.label}: assign credit", **CACHED_FOLDER)
def assign_credit(
    run: Run, batch: Batch, after: Sequence[Saved], state: dict[str, Any], parts: Sequence[Credit]
) -> Saved:
    work = partial(iteration.assign_credit, batch.trials, *parts)
    return batch.advance("assign_credit", after, work, [*parts, _Advantages(batch.trials)])


@task(task_run_name="{batch.label}: grow the bank", **CACHED_FOLDER)
def grow_bank(
    run: Run, batch: Batch, after: Sequence[Saved], checkpoint: Checkpoint, parts: Sequence[Bank | LinkedNotes]
) -> Saved:
    return batch.advance("grow_bank", after, partial(parts[0].learn, batch.trials), parts)


class _Rows:
    """What one phase adds to the trials. An opponent's moves are in the episodes, so its steps are left out."""

    def __init__(self, trials: Sequence[Trial], episode: int, phase: Phase) -> None:
        self._trials, self._episode, self._phase = trials, episode, phase

    def state_dict(self) -> dict[Any, Any]:
        agents, opponents = [trial.agent for trial in self._trials], [trial.opponent for trial in self._trials]
        if self._phase == "reflect":
            return {STEPS: self._steps(agents), _OPPONENT_NOTES: self._steps(opponents)}
        failures = [row for row in dropped(self._trials) if row.episode == self._episode]
        episodes = {EPISODES: self._episodes(agents), _OPPONENT_EPISODES: self._episodes(opponents)}
        return {STEPS: self._steps(agents), FAILURES: failures, **episodes}

    def load_state_dict(self, state: Mapping[Any, Any]) -> None:
        trials = {trial.matchup.trial: trial for trial in self._trials}
        for step in state[STEPS]:
            trials[step.trial].agent.add_steps([step])
        for step in state.get(_OPPONENT_NOTES, ()):
            trials[step.trial].opponent.add_steps([step])
        for row in state.get(EPISODES, ()):
            trials[row.trial].agent.add_episode(row)
            trials[row.trial].moves.append([*map(Move, row.movers, row.actions)])
        for row in state.get(_OPPONENT_EPISODES, ()):
            trials[row.trial].opponent.add_episode(row)
        for row in state.get(FAILURES, ()):
            trials[row.trial].failure = Failure(row.episode, row.culprit, row.traceback)

    def _episodes(self, seats: Sequence[Seat]) -> list[Episode]:
        return [row for seat in seats for row in seat.episodes[-1:] if row.episode == self._episode]

    def _steps(self, seats: Sequence[Seat]) -> list[Step]:
        def is_new(step: Step) -> bool:
            return (step.episode, step.phase) == (self._episode, self._phase)

        return [step for seat in seats for step in [*takewhile(is_new, reversed(seat.steps))][::-1]]


class _Advantages:
    def __init__(self, trials: Sequence[Trial]) -> None:
        self._steps = steps_of(trials)

    def state_dict(self) -> dict[Any, Any]:
        return {name: [*map(attrgetter(name), self._steps)] for name in ("step_return", "advantage")}

    def load_state_dict(self, state: Mapping[Any, Any]) -> None:
        for step, step_return, advantage in zip(self._steps, state["step_return"], state["advantage"], strict=True):
            step.step_return, step.advantage = step_return, advantage
