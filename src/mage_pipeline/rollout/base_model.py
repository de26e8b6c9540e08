"""The model that an experiment starts from. A `scratch` one learns its vocabulary from random play."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil

from mage_pipeline.config.sections import SCRATCH, ChatConfig
from mage_pipeline.engines.futures import Later
from mage_pipeline.envs.adapters.openspiel import Mcts
from mage_pipeline.envs.registry import random_player
from mage_pipeline.models.source import ScratchConfig, pin_model
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.rollout.failures import check_failures
from mage_pipeline.rollout.form import FORM
from mage_pipeline.rollout.matchups import sample_groups
from mage_pipeline.rollout.memory import Memory
from mage_pipeline.rollout.players import Decision, Player, ScriptedPlayer, Turn
from mage_pipeline.rollout.prompts import Situation
from mage_pipeline.rollout.trials import Referee
from mage_pipeline.storage.checkpoint import ModelSource
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import Episode, Failure

# The work is limited by counts and not by time, so that every machine learns the same vocabulary.
_TRIALS, _EPISODES, _PROMPTS_OF_AN_EPISODE = 96, 3, 16
_TURNS, _CHARACTERS = 2000, 400_000


def base_model(experiment: Experiment, pinned: ModelSource | None = None) -> ModelSource:
    """`pinned` is what DVC has fixed. That is done without the game, so for `scratch` it holds only the name."""
    settings = experiment.settings
    if settings.model.name == SCRATCH:
        texts = [text for _, part in sorted(experiment.trained_parts.items()) for text in _sample_text(part)]
        return ScratchConfig.learn(texts, settings.model, settings.seed).to_source()
    return pinned or pin_model(settings.model)


def _sample_text(experiment: Experiment) -> Iterator[str]:
    """The prompts, actions and true notes of random play against the training pool."""
    turns = characters = 0
    for memory, situations, episode in _play_at_random(experiment):
        spec, shown = memory.spec, memory.shown(episode.episode)
        actions = dict.fromkeys(action for situation in situations for action in situation.actions)
        replies = "".join(f" {action}" for action in [*actions, *episode.actions[:_PROMPTS_OF_AN_EPISODE]])
        stride = ceil(len(situations) / _PROMPTS_OF_AN_EPISODE) or 1
        texts = [spec.templates["play"].render(seen._replace(memory=shown)) + replies for seen in situations[::stride]]
        memory.add(episode.recap)
        if spec.reflects:
            looking_back = memory.looking_back()._replace(form=FORM if spec.note_form else "")
            texts.append(f"{spec.templates['reflect'].render(looking_back)} {episode.fact}")
            memory.note(f"{experiment.game.environment.note_opener} {episode.fact}")
        yield from texts
        turns, characters = turns + len(situations), characters + sum(map(len, texts))
        if turns >= _TURNS or characters >= _CHARACTERS:
            return


def _play_at_random(experiment: Experiment) -> Iterator[tuple[Memory, list[Situation], Episode]]:
    """Episodes one at a time, each with what the agent saw in it, and with a memory for its trial."""
    game, agent, stand_in = experiment.game, _Wanderer(experiment), _Wanderer(experiment)

    def opponent(name: str) -> Player:
        script = game.opponents[name]  # A chat model costs money, and a search time.
        return stand_in if isinstance(script, ChatConfig | Mcts) else ScriptedPlayer(script)

    # Failures are judged over all the trials, as in training, and not within a batch of one.
    referee = Referee(replace(game, config=game.config.model_copy(update={"max_failure_rate": 1})), agent, opponent)
    failures: list[Failure] = []
    for matchup in sample_groups(experiment, _TRIALS, 1, "vocabulary", mixed=True):
        traits = experiment.members[matchup.trial % len(experiment.members)]
        rollouts, memory = Rollouts([matchup]), Memory(experiment.spec.with_traits(traits))
        for episode in range(min(_EPISODES, experiment.settings.trial.episodes)):
            agent.seen = []
            rollouts = referee.play_episode(rollouts, episode)
            if rollouts.failures:
                failures += rollouts.failures
                check_failures(failures, _TRIALS, game.config)
                break
            yield memory, agent.seen, rollouts.episodes[-1]


class _Wanderer(Player):
    """Plays at random, and keeps what it has seen. Where the game offers no random move, it spends its turns."""

    def __init__(self, experiment: Experiment) -> None:
        environment = experiment.game.environment
        self._random, self._is_games_own = ScriptedPlayer(random_player(environment)), "random" in environment.opponents
        self.seen: list[Situation] = []

    def act(self, turns: Sequence[Turn]) -> Iterator[Decision | Later[Decision]]:
        for turn in turns:
            self.seen.append(turn.situation)
            yield from self._random.act([turn]) if turn.situation.actions or self._is_games_own else [Decision(None)]
