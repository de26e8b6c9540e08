"""The model that an experiment starts from. A `scratch` one learns its vocabulary from random play."""

from collections.abc import Iterator, Sequence
from math import ceil
from operator import attrgetter

from mage_pipeline.config.forms import describe
from mage_pipeline.config.sections import SCRATCH, FrozenModel, Hyperparameters
from mage_pipeline.core.matchups import sample_groups
from mage_pipeline.core.memory import Memory
from mage_pipeline.core.players import ScriptedPlayer
from mage_pipeline.core.rollout import check_failures, play_episode
from mage_pipeline.core.types import Decision, Episode, Player, Trial, Turn
from mage_pipeline.engines.futures import Future
from mage_pipeline.envs.base import Searching
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.registry import random_player
from mage_pipeline.experiment import Experiment, GameSetup
from mage_pipeline.extensions.tools import offer_tools
from mage_pipeline.models.source import ScratchConfig, pin_model
from mage_pipeline.prompts import Situation
from mage_pipeline.storage.checkpoint import ModelSource

# The work is limited by counts and not by time, so that every machine learns the same vocabulary.
_TRIALS, _EPISODES, _PROMPTS_OF_AN_EPISODE = 96, 3, 16
_TURNS, _CHARACTERS = 2000, 400_000


def base_model(experiment: Experiment, pinned: ModelSource | None = None) -> ModelSource:
    """`pinned` is what DVC has fixed. That is done without the game, so for `scratch` it holds only the name."""
    settings = experiment.settings
    if settings.model.name == SCRATCH:
        games = sorted(experiment.trained_games, key=attrgetter("label"))
        texts = [text for setup in games for text in _sample_text(setup, experiment.members)]
        return ScratchConfig.learn(texts, settings.model, settings.seed).to_source()
    return pinned or pin_model(settings.model)


def _sample_text(setup: GameSetup, members: Sequence[Hyperparameters]) -> Iterator[str]:
    """The prompts, actions and true notes of random play against the training pool."""
    turns = characters = 0
    for memory, situations, episode in _play_at_random(setup, members):
        spec = memory.spec or setup.spec
        shown = memory.shown(episode.episode)
        actions = dict.fromkeys(action for situation in situations for action in situation.actions)
        replies = "".join(f" {action}" for action in [*actions, *episode.actions[:_PROMPTS_OF_AN_EPISODE]])
        stride = ceil(len(situations) / _PROMPTS_OF_AN_EPISODE) or 1
        texts = [spec.templates["play"].render(seen._replace(memory=shown)) + replies for seen in situations[::stride]]
        memory.add(episode.recap)
        if spec.reflects:
            prompt = spec.templates["reflect"].render(memory.looking_back()._replace(form=describe(spec.fields)))
            lines = [f"{label}: {' '.join(choices)}" for label, choices in spec.fields.items()]
            texts.append("\n".join([f"{prompt} {episode.fact}", *lines]))
            memory.note(" ".join(lines) or f"{setup.game.environment.note_opener} {episode.fact}")
        yield from texts
        turns, characters = turns + len(situations), characters + sum(map(len, texts))
        if turns >= _TURNS or characters >= _CHARACTERS:
            return


def _play_at_random(
    setup: GameSetup, members: Sequence[Hyperparameters]
) -> Iterator[tuple[Memory, list[Situation], Episode]]:
    """Episodes one at a time, each with what the agent saw in it, and with a memory for its trial."""
    game, agent, stand_in, trials = setup.game, _Wanderer(setup.game), _Wanderer(setup.game), []
    pool = setup.own_training_pool()
    for matchup in sample_groups(pool, _TRIALS, 1, (setup.settings.seed, "vocabulary"), mixed=True):
        script = game.opponents[matchup.opponent]  # A model may cost money, and a search time.
        opponent = stand_in if isinstance(script, FrozenModel | Searching) else ScriptedPlayer(script)
        trials.append(trial := Trial(matchup, game, offer_tools(agent, game), opponent))
        memory = Memory(setup.spec.with_hyperparameters(members[matchup.trial % len(members)]))
        for episode in range(min(_EPISODES, setup.settings.trial.episodes)):
            agent.seen = []
            play_episode([trial], episode, _TRIALS)
            if trial.failure:
                check_failures(trials, _TRIALS)
                break
            yield memory, agent.seen, trial.agent.episodes[-1]


class _Wanderer(Player):
    """Plays at random, and keeps what it has seen. Where the game offers no random move, it spends its turns."""

    def __init__(self, game: Game) -> None:
        environment = game.environment
        self._random, self._is_games_own = ScriptedPlayer(random_player(environment)), "random" in environment.opponents
        self.seen: list[Situation] = []

    def act(self, turns: Sequence[Turn]) -> Iterator[Decision | Future[Decision]]:
        for turn in turns:
            self.seen.append(turn.situation)
            yield from self._random.act([turn]) if turn.situation.actions or self._is_games_own else [Decision(None)]
