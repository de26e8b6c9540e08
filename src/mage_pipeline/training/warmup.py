"""The warm-up of a run: its examples come from the game's facts, a teacher and demonstrations."""

from collections.abc import Iterator, Mapping, Sequence
from random import Random

from mage_pipeline.config.sections import Hyperparameters
from mage_pipeline.core.imitation import Examples, Student, collect_examples, imitate
from mage_pipeline.core.learner import Learner
from mage_pipeline.core.losses import imitation
from mage_pipeline.core.matchups import sample_groups
from mage_pipeline.core.players import ModelPlayer
from mage_pipeline.core.types import Decision, Episode, Matchup, Player, Step, Turn
from mage_pipeline.engines import Sampling
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.envs import Informed, Opponent
from mage_pipeline.envs.composite import playing
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import InputError, blaming
from mage_pipeline.experiment import Experiment, GameSetup
from mage_pipeline.experiment.trials import against_pool, load_player, style_for
from mage_pipeline.extensions.demonstrations import replay
from mage_pipeline.extensions.tools import offer_tools
from mage_pipeline.log import warn_once
from mage_pipeline.models.policy import Policy


def warm_up(experiment: Experiment, hyperparameters: Hyperparameters, policy: Policy) -> Iterator[float]:
    """Yields the loss on each step's new examples, as it is taken."""
    settings, warmup = experiment.settings, experiment.settings.warmup
    games = model_players(experiment, hyperparameters, policy)
    shown = [steps for setup, model in games for steps in demonstrated(setup, model)]

    def draw(step: int) -> tuple[Examples, Random]:
        rng, examples = Random(derive(settings.seed, "demonstrations", step)), list[Sequence[Step]]()
        if warmup.teacher or settings.teaches_facts:
            matchups = sample_groups(experiment.pool("train"), warmup.trials, 1, (settings.seed, "warmup", step))
            for setup, model in games:
                examples += teach(setup, model, [own for own in matchups if own.opponent.startswith(setup.game.prefix)])
        examples += filter(None, rng.sample(shown, min(len(shown), warmup.trials)))
        if not examples:
            raise InputError(
                "warmup.steps: there are no notes or actions to learn from. Facts need a game with a `fact` method and "
                "trials that go past one episode, and all examples need prompts within rollout.max_prompt_tokens."
            )
        return examples, rng

    learner = Learner(policy, settings.train, [imitation])
    return imitate(learner, warmup, settings.warmup_steps, map(draw, range(settings.warmup_steps)))


def model_players(
    experiment: Experiment, hyperparameters: Hyperparameters, policy: Policy
) -> list[tuple[GameSetup, ModelPlayer]]:
    """The policy as a player of each game that it trains on."""
    rollout = experiment.settings.rollout
    engine = TransformersEngine(policy, rollout.pack_tokens, rollout.cache_tokens)
    specs = [(setup, setup.spec.with_hyperparameters(hyperparameters)) for setup in experiment.trained_games]
    return [(setup, ModelPlayer(style_for(spec, policy.tokenizer), engine, Sampling())) for setup, spec in specs]


def teach(setup: GameSetup, model: ModelPlayer, matchups: Sequence[Matchup]) -> Examples:
    """The examples of new trials against the training pool."""
    warmup, actor = setup.settings.warmup, load_player(setup, model.engine, None)
    teacher: Player | None = None
    if isinstance(setup.teacher, Informed):
        teacher = _InformedPlayer(setup.game, setup.teacher, matchups)
    elif setup.teacher:
        teacher = load_player(setup, model.engine, warmup.teacher)
    if teacher:
        actor = {"teacher": teacher, "student": offer_tools(model, setup.game), "random": actor}[warmup.played_by]
    return examples_of(setup, Student(model, teacher, actor, warmup.thoughts), matchups, {})


def examples_of(
    setup: GameSetup, student: Student, matchups: Sequence[Matchup], stand_ins: Mapping[str, Player]
) -> Examples:
    trials = against_pool(setup, offer_tools(student, setup.game), matchups, stand_ins)
    facts, rng = setup.settings.warmup.facts, Random(derive("facts", *(own.policy_seed for own in matchups)))

    def known(episode: Episode) -> str:
        if facts == "random":  # Each is as likely as any other, so that not even their shares tell anything.
            seen = sorted({past.fact for trial in trials for past in trial.agent.episodes} - {""})
            return rng.choice(seen or [""])
        return episode.fact if facts else ""

    episodes = setup.settings.trial.episodes
    examples = collect_examples(trials, episodes, student, known if student.model.spec.writes_free_notes else None)
    for reason in student.left_out:
        warn_once(f"some of the warm-up's examples are left out, since {reason}")
    return examples


def demonstrated(setup: GameSetup, model: ModelPlayer) -> Examples:
    examples, warmup = [], setup.settings.warmup
    for number, shown in setup.demonstrations.items():
        with blaming(f"warmup.demonstrations: {warmup.demonstrations}, line {number}"):
            examples.append(replay(shown, setup.game, model, warmup))
    return examples


class _InformedPlayer(Player):
    def __init__(self, game: Game, teacher: Informed, matchups: Sequence[Matchup]) -> None:
        self._teacher, self._game = teacher, game
        self._matchups = {matchup.policy_seed: matchup for matchup in matchups}

    def act(self, turns: Sequence[Turn]) -> list[Decision]:
        return [Decision(turn.guard.call(self._answer, turn, by_player=True)) for turn in turns]

    def _answer(self, turn: Turn) -> str:
        matchup = self._matchups[turn.trial_seed]
        if not isinstance(script := self._game.opponent(matchup.opponent, "the opponent"), Opponent):
            raise InputError(f"warmup.teacher: it must know its opponent, and '{matchup.opponent}' is a model.")
        opponent = playing(script, matchup.world_seed, turn.situation.episode)
        return self._teacher.answer(turn.game, opponent, Random(turn.seed), turn.earlier)
