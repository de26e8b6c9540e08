"""A model that cannot yet write a valid move is shown some, since RL could learn nothing from its forfeits."""

from collections.abc import Iterable, Sequence
from random import Random
from statistics import fmean

from mage_pipeline.config.sections import Hyperparameters
from mage_pipeline.core.imitation import Examples, Student, imitate
from mage_pipeline.core.learner import Learner
from mage_pipeline.core.losses import imitation
from mage_pipeline.core.matchups import sample_groups
from mage_pipeline.core.players import ModelPlayer, Wrapper
from mage_pipeline.core.rollout import play_episode
from mage_pipeline.core.types import Decision, Matchup, Player, Turn
from mage_pipeline.engines.futures import Future, wait
from mage_pipeline.envs.seeds import derive
from mage_pipeline.experiment import Experiment, GameSetup
from mage_pipeline.experiment.trials import against_pool, load_player
from mage_pipeline.extensions.tools import offer_tools
from mage_pipeline.log import say
from mage_pipeline.models.policy import Policy
from mage_pipeline.training.warmup import examples_of, model_players

_TOO_FEW, _ENOUGH = 0.5, 0.95
"""The shares of valid replies below which teaching begins, and at which it ends."""
_CHECK_EVERY, _MOST_STEPS = 5, 100


def teach_format(experiment: Experiment, hyperparameters: Hyperparameters, policy: Policy) -> None:
    """Imitate each game's random player for as long as it takes, which for most models is not at all."""
    settings = experiment.settings
    lessons = [_Lesson(*pair) for pair in model_players(experiment, hyperparameters, policy) if _can_be_taught(pair[0])]

    def valid_share(step: int) -> float:
        return min((lesson.valid_share(step) for lesson in lessons), default=1)

    def draw(step: int) -> tuple[Examples, Random]:
        examples = [steps for lesson in lessons for steps in lesson.examples(step)]
        return examples, Random(derive(settings.seed, "format", step))

    if (before := valid_share(0)) >= _TOO_FEW:
        return
    if all(step.reply_tokens > settings.rollout.reply_limit for steps in draw(0)[0] for step in steps):
        return  # No teaching can help. The run will warn of replies that are cut off.
    say(f"Only {before:.0%} of the model's first moves are valid, so it is taught the format from random play.")
    learner = Learner(policy, settings.train, [imitation])
    for done, _ in enumerate(imitate(learner, settings.warmup, _MOST_STEPS, map(draw, range(_MOST_STEPS))), 1):
        if done % _CHECK_EVERY == 0 and (share := valid_share(done)) >= _ENOUGH:
            break
    say(f"After {done} steps of that, {share:.0%} are valid.")


def _can_be_taught(setup: GameSetup) -> bool:
    """Whether replies are free, and there is a random player. A choice among listed actions is always valid."""
    if setup.game.lists_actions():
        return setup.spec.style == "reasoning"
    return "random" in setup.game.environment.opponents


class _Lesson:
    """Random play in one game. It stands in for a chat model too, since that costs money."""

    def __init__(self, setup: GameSetup, model: ModelPlayer) -> None:
        self._setup, self._model, self._random = setup, model, load_player(setup, model.engine, None)
        self._stand_ins = {own.name: self._random for own in setup.pool("train") if setup.game.has_chat_model([own])}

    def examples(self, step: int) -> Examples:
        student = Student(self._model, self._random, self._random, self._setup.settings.warmup.thoughts)
        return examples_of(self._setup, student, self._matchups("format", step), self._stand_ins)

    def valid_share(self, step: int) -> float:
        test = _FirstReplies(offer_tools(self._model, self._setup.game), self._random)
        play_episode(against_pool(self._setup, test, self._matchups("validity", step), self._stand_ins), 0)
        return fmean(test.valid.values() or [1])

    def _matchups(self, *place: int | str) -> list[Matchup]:
        settings = self._setup.settings
        return sample_groups(self._setup.own_training_pool(), settings.warmup.trials, 1, (settings.seed, *place))


class _FirstReplies(Wrapper):
    """Notes whether the player's first reply in each trial is valid. The `actor` makes the moves."""

    def __init__(self, player: Player, actor: Player) -> None:
        super().__init__(player)
        self._actor, self.valid = actor, dict[int, bool]()

    def act(self, turns: Sequence[Turn]) -> Iterable[Decision | Future[Decision]]:
        if new := [turn for turn in turns if turn.trial_seed not in self.valid]:
            for turn, decision in zip(new, map(wait, self.player.act(new)), strict=True):
                self.valid[turn.trial_seed] = bool(decision.action or decision.again)
        return self._actor.act(turns)
