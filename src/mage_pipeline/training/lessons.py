"""The replies that a student should have given: by the game's facts, by a teacher, or by a demonstration."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from random import Random

from mage_pipeline.config.games import label_of
from mage_pipeline.engines import Completion
from mage_pipeline.engines.futures import wait
from mage_pipeline.envs import Informed, Opponent
from mage_pipeline.envs.composite import playing
from mage_pipeline.envs.seeds import derive, world_seed
from mage_pipeline.errors import InputError
from mage_pipeline.log import warn_once
from mage_pipeline.rollout.demonstrations import Demonstration
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.rollout.lineup import against_pool, load_player
from mage_pipeline.rollout.matchups import sample_groups
from mage_pipeline.rollout.players import Decision, Player, Turn, rested
from mage_pipeline.rollout.prompts import Situation
from mage_pipeline.rollout.speakers import ModelPlayer
from mage_pipeline.rollout.styles import TAGS, Prompt
from mage_pipeline.rollout.trials import Referee, Trial, note_steps, play_trials
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import Matchup, Phase, Reply, Step

_NOTHING_KNOWN = "I know nothing yet."


def teach(experiment: Experiment, student: ModelPlayer, step: int) -> Sequence[Step]:
    """The lessons of new trials against the training pool."""
    settings, lessons = experiment.settings, list[Step]()
    matchups = sample_groups(experiment, settings.warmup.trials, 1, "warmup", step)
    for label, part in experiment.trained_parts.items():
        if own := [matchup for matchup in matchups if label_of(settings, matchup.opponent) == label]:
            spec = student.spec.with_texts(part.spec.texts) if label else student.spec
            lessons += _teach_game(part, ModelPlayer(spec, student.engine, student.tokenizer, student.sampling), own)
    return lessons


def _teach_game(experiment: Experiment, student: ModelPlayer, matchups: Sequence[Matchup]) -> Sequence[Step]:
    settings, engine = experiment.settings, student.engine
    teacher: Player | None = None
    actor = load_player(experiment, engine, None)
    if isinstance(experiment.teacher, Informed):
        teacher = _InformedPlayer(experiment, experiment.teacher, matchups)
    elif experiment.teacher:
        teacher = load_player(experiment, engine, settings.warmup.teacher)
    if teacher:
        actor = {"teacher": teacher, "student": student, "random": actor}[settings.warmup.played_by]
    pupil, last = _Pupil(student, teacher, actor, settings.warmup.thoughts), settings.trial.episodes - 1
    lesson = _Lesson(against_pool(experiment, pupil), pupil, settings.warmup.facts)
    rollouts = lesson.reflect(play_trials(lesson, Rollouts(matchups), last), last) if last else Rollouts(matchups)
    rollouts = lesson.play_episode(rollouts, last) if teacher else rollouts
    for reason in pupil.left_out:
        warn_once(f"some of the warm-up's lessons are left out, since {reason}")
    return rollouts.steps


def replay(experiment: Experiment, student: ModelPlayer, shown: Demonstration) -> Sequence[Step]:
    """The lessons of one demonstration. The game is played again with its moves, which must all be legal."""
    game = experiment.game if shown.redeal is None else replace(experiment.game, redeal=shown.redeal)
    opponent, seed = shown.opponent or next(iter(game.opponents)), world_seed(shown.seed, evaluation=False)
    script = _Replay(shown)
    pupil = _Pupil(student, script, script, experiment.settings.warmup.thoughts)
    notes = [episode.note for episode in shown.episodes]
    lesson = _Lesson(Referee(game, pupil, lambda _: script), pupil, experiment.settings.warmup.facts, notes)
    rollouts = play_trials(lesson, Rollouts([Matchup(0, 0, "train", opponent, shown.seat, seed, 0)]), len(notes))
    if pupil.left_out:
        raise InputError(f"{len(pupil.left_out)} of its moves and notes cannot be taught, since {pupil.left_out[0]}")
    for number, moves in enumerate(script.moves, 1):
        if (move := next(moves, None)) is not None:
            raise InputError(f"episode {number} is over before the move {move!r:.80}.")
    return rollouts.steps


class _Pupil(Player):
    """Sits in the student's seat with its memory. It plays the actor's move, and records the teacher's."""

    def __init__(self, student: ModelPlayer, teacher: Player | None, actor: Player, recalls: bool) -> None:
        self.student, self.teacher, self._actor, self.spec = student, teacher, actor, student.spec
        self._recalls = recalls
        self.left_out: list[str] = []
        """For each lesson that could not be taught, why."""

    def rest(self) -> None:
        for player in filter(None, (self._actor, self.teacher)):
            player.rest()

    def act(self, turns: Sequence[Turn]) -> Iterator[Decision]:
        played = [*map(wait, self._actor.act(turns))]
        if self.teacher is None:
            yield from played
            return
        taught = played if self.teacher is self._actor else [*map(wait, self.teacher.act(turns))]
        for turn, (action, own, call), (answer, said, _) in zip(turns, played, taught, strict=True):
            if own and self._actor is self.student:  # It has built the prompt already.
                choices = tuple(map(tuple, own.choices))
                prompt = Prompt(own.prompt, tuple(own.prompt_ids), own.trimmed, choices, own.stop != "overflow")
            else:
                prompt = self.student.prompt("play", turn.situation, turn.last)
            if answer and prompt.choices and answer not in turn.situation.actions:
                self.left_out.append("the `direct` style can say only the actions that the game lists.")
                answer = None
            thought = self.thought("play", turn.situation, said)
            yield Decision(action, self.reply("play", prompt, answer, thought) if answer else None, call)

    def thought(self, phase: Phase, situation: Situation, said: Reply | None) -> str:
        """What the teacher `said` before its tag. Or else the newest thing learned, which is true and names no move."""
        if said:
            return re.sub(rf"(?is)(.*)<{TAGS[phase]}>.*", r"\1", said.reply)
        remembered = (past.note or past.recap for past in reversed(situation.memory))
        return situation.recap or next(remembered, _NOTHING_KNOWN) if self._recalls else ""

    def reply(self, phase: Phase, prompt: Prompt, answer: str, thought: str) -> Reply | None:
        """The thought and the answer in the student's tokens. None if they do not fit."""
        student = self.student
        tokens = student.style.write(phase, prompt, answer, thought)
        if thought and len(tokens) > student.spec.max_reply_tokens:  # It would learn to be cut off before its answer.
            tokens = student.style.write(phase, prompt, answer)
        if prompt.fits and len(prompt.tokens) + len(tokens) <= student.tokenizer.context:
            return student.reply(prompt, Completion(tokens, (), "stop"), answer)
        self.left_out.append("their prompts do not fit. Raise rollout.max_prompt_tokens, within the model's context.")
        return None


class _Lesson:
    """The phases of a trial. A note is the demonstration's, or else the game's fact, or else the teacher's."""

    def __init__(self, referee: Referee, pupil: _Pupil, facts: bool, notes: Sequence[str | None] = ()) -> None:
        self._referee, self._pupil, self._facts, self._notes = referee, pupil, facts, notes

    def play_episode(self, rollouts: Rollouts, episode: int) -> Rollouts:
        return self._referee.play_episode(rollouts, episode)

    def reflect(self, rollouts: Rollouts, episode: int) -> Rollouts:
        student, opener, lessons = self._pupil.student, self._referee.game.environment.note_opener, []
        if not student.spec.reflects or student.spec.note_form:
            return rollouts
        trials = self._referee.ongoing(rollouts)
        said = self._ask_teacher([trial for trial in trials if not self._known(trial)], episode)
        for trial in trials:
            own = said.get(trial.matchup.trial)
            note = self._known(trial) or (own and own.answer) or ""
            if ending := note.strip().removeprefix(opener).strip():
                situation = _looking_back(trial)
                prompt, thought = student.prompt("reflect", situation), self._pupil.thought("reflect", situation, own)
                reply = self._pupil.reply("reflect", prompt, f"{opener} {ending}", thought)
                lessons += note_steps(trial.matchup, trial.agent.seat, episode, [reply] if reply else [])
        return rollouts + Rollouts(steps=lessons)

    def _known(self, trial: Trial) -> str:
        last = trial.episodes[-1]
        return (self._notes[last.episode] if self._notes else "") or last.fact * self._facts

    def _ask_teacher(self, trials: Sequence[Trial], episode: int) -> dict[int, Reply]:
        if not (teacher := self._pupil.teacher):
            return {}
        with rested([teacher]):
            seeds = [derive(trial.agent.seed, episode, "reflect") for trial in trials]
            notes = teacher.write_notes([*map(_looking_back, trials)], seeds)
        return {trial.matchup.trial: note[0] for trial, note in zip(trials, notes, strict=True) if note}


def _looking_back(trial: Trial) -> Situation:
    assert trial.agent.memory
    return trial.agent.memory.looking_back()


class _InformedPlayer(Player):
    def __init__(self, experiment: Experiment, teacher: Informed, matchups: Sequence[Matchup]) -> None:
        self._teacher, self._game = teacher, experiment.game
        self._matchups = {matchup.policy_seed: matchup for matchup in matchups}

    def act(self, turns: Sequence[Turn]) -> list[Decision]:
        return [Decision(turn.guard.call(partial(self._answer, turn), by_player=True)) for turn in turns]

    def _answer(self, turn: Turn) -> str:
        matchup = self._matchups[turn.trial_seed]
        if not isinstance(script := self._game.opponent(matchup.opponent, "the opponent"), Opponent):
            raise InputError(f"warmup.teacher: it must know its opponent, and '{matchup.opponent}' is a chat model.")
        opponent = playing(script, matchup.world_seed, turn.situation.episode)
        return self._teacher.answer(turn.game, opponent, Random(turn.seed), turn.earlier)


class _Replay(Player):
    """Makes a demonstration's moves, in both seats."""

    def __init__(self, shown: Demonstration) -> None:
        self.moves = [iter(episode.moves) for episode in shown.episodes]

    def act(self, turns: Sequence[Turn]) -> Iterator[Decision]:
        for turn in turns:
            number, listed = turn.situation.episode + 1, " | ".join(turn.situation.actions)
            if (move := next(self.moves[number - 1], None)) is None:
                raise InputError(f"episode {number} has too few moves. It needs those of both players, to the end.")
            if (action := turn.read_action(move)) is None:
                raise InputError(
                    f"in episode {number}, {move!r:.80} is not a legal move{f': {listed:.200}' * bool(listed)}."
                )
            yield Decision(action)
