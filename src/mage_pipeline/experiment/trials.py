"""From an experiment's names and checkpoints to trials, with a player in each seat."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import cast

from mage_pipeline.config import Settings
from mage_pipeline.config.sections import AgentConfig, ChatConfig
from mage_pipeline.core.matchups import PoolEntry, sample_groups
from mage_pipeline.core.players import ModelPlayer, ScriptedPlayer, Wrapper
from mage_pipeline.core.types import Matchup, Player, Split, Trial
from mage_pipeline.engines import Engine, Sampling
from mage_pipeline.envs.base import Opponent, Searching
from mage_pipeline.envs.registry import random_player
from mage_pipeline.envs.seeds import derive, world_seed
from mage_pipeline.experiment import Experiment, GameSetup
from mage_pipeline.extensions.amem import LinkedNotes
from mage_pipeline.extensions.bank import Bank, WithBank
from mage_pipeline.extensions.forms import WithForm
from mage_pipeline.extensions.snapshots import snapshots_of
from mage_pipeline.extensions.tools import ReasoningWithTools, offer_tools
from mage_pipeline.models.tokenizer import Tokenizer
from mage_pipeline.prompts.spec import AgentSpec
from mage_pipeline.prompts.styles import Direct, Style
from mage_pipeline.storage.agents import pinned_agent
from mage_pipeline.storage.checkpoint import Weights

PlayerRef = Weights | str | None
"""Who plays as the agent: a model, an opponent or guest by its name, or None for random play."""


def training_matchups(experiment: Experiment, iteration: int, pool: Sequence[PoolEntry] | None = None) -> list[Matchup]:
    settings, rollout = experiment.settings, experiment.settings.rollout
    place, mixed = (settings.seed, "iteration", iteration), settings.sampling.mix_groups
    return sample_groups(pool or experiment.pool("train"), rollout.groups, rollout.group_size, place, mixed)


def validation_matchups(experiment: Experiment) -> list[Matchup]:
    """They are the same throughout a run, so that its checkpoints and learners are compared fairly."""
    settings = experiment.settings
    return sample_groups(experiment.pool("validation"), settings.validation_trials, 1, (settings.seed, "validation"))


def evaluation_matchups(setup: GameSetup) -> list[Matchup]:
    """They are the same for every agent and run seed, whatever else is in the pool."""
    evaluate, game = setup.settings.evaluate, setup.game
    splits: tuple[Split, ...] = ("train", "heldout")
    opponents, matchups = [(split, entry.name) for split in splits for entry in setup.pool(split)], []
    for trial, ((split, name), index) in enumerate(product(opponents, range(evaluate.trials))):
        world = world_seed(evaluate.seed, name, index, evaluation=True)
        policy, seat = derive("evaluation", evaluate.seed, name, index), game.seats[index % len(game.seats)]
        matchups.append(Matchup(trial, trial, split, name, seat, world, policy, game.config.name))
    return matchups


def new_trials(
    games: Sequence[GameSetup], engine: Engine, agent: PlayerRef, matchups: Sequence[Matchup], evaluating: bool
) -> list[Trial]:
    """The agent against each matchup's opponent, which may be a snapshot that its checkpoint holds."""
    trials = []
    for setup in games:
        own = [matchup for matchup in matchups if len(games) == 1 or matchup.opponent.startswith(setup.game.prefix)]
        selves = {}
        if isinstance(agent, Weights) and agent.checkpoint:
            for name, snapshot in snapshots_of(agent.checkpoint).items():
                selves[setup.game.prefix + name] = load_player(setup, engine, Weights(agent.model, snapshot), False)
        trials += against_pool(setup, load_player(setup, engine, agent, evaluating), own, selves)
    return sorted(trials, key=lambda trial: trial.matchup.trial)


def against_pool(
    setup: GameSetup, agent: Player, matchups: Sequence[Matchup], others: Mapping[str, Player] | None = None
) -> list[Trial]:
    """Trials against the game's opponents, or against `others` of those names."""
    opponents = dict(others or {})
    for name in {matchup.opponent for matchup in matchups} - opponents.keys():
        opponents[name] = _load_by_name(setup, name)
    stops = setup.settings.trial.stop_on_success
    return [Trial(matchup, setup.game, agent, opponents[matchup.opponent], stops) for matchup in matchups]


def choose_sampling(settings: Settings, evaluating: bool) -> Sampling:
    if evaluating:
        return Sampling(settings.evaluate.temperature, settings.evaluate.top_p, settings.evaluate.top_k)
    return Sampling(settings.rollout.temperature)  # The learner could not give a truncated distribution its gradient.


def load_player(setup: GameSetup, engine: Engine, who: PlayerRef, evaluating: bool = True) -> Player:
    """A checkpoint plays by the game's spec, but a learner of a population keeps its temperature and prompts."""
    if who is None:
        return ScriptedPlayer(random_player(setup.game.environment))
    if isinstance(who, str):
        return _load_by_name(setup, who)
    own = who.checkpoint.hyperparameters if who.checkpoint else {}
    spec, settings = setup.spec.with_hyperparameters(own), setup.settings.with_hyperparameters(own)
    sampling = choose_sampling(settings, evaluating)
    return offer_tools(_Lazy(spec, lambda: with_extensions(model_player(spec, engine, who, sampling))), setup.game)


def model_player(spec: AgentSpec, engine: Engine, weights: Weights, sampling: Sampling) -> ModelPlayer:
    from mage_pipeline.models.loading import load_tokenizer  # Scripted players need not wait for torch.

    return ModelPlayer(style_for(spec, load_tokenizer(weights.model)), engine, sampling, weights)


def style_for(spec: AgentSpec, tokenizer: Tokenizer) -> Style:
    return (Direct if spec.style == "direct" else ReasoningWithTools)(spec, tokenizer)


def with_extensions(model: ModelPlayer) -> Player:
    """The model with the form that its spec asks for, and with the bank that its checkpoint holds."""
    player = WithForm(model) if model.spec.note_form else model
    if not (model.weights and model.weights.checkpoint and model.weights.checkpoint.tables):
        return player
    model.weights.checkpoint.restore(notes := LinkedNotes(model.spec), bank := Bank(model.spec.shown))
    return WithBank(player, notes.index() if notes.notes else bank.index()) if notes.notes or bank.cases else player


def _load_by_name(setup: GameSetup, name: str) -> Player:
    opponent = setup.game.opponent(name, "the player")
    if isinstance(opponent, Searching):
        from mage_pipeline.scale.search import SearchPlayer

        return SearchPlayer(opponent)
    if isinstance(opponent, Opponent):
        return ScriptedPlayer(opponent)
    if isinstance(opponent, AgentConfig):
        return offer_tools(_agent_player(setup, opponent), setup.game)
    return offer_tools(_chat_player(setup, name, cast(ChatConfig, opponent)), setup.game)


def _agent_player(setup: GameSetup, config: AgentConfig) -> Player:
    agent = pinned_agent(config.checkpoint, str(config.digest))
    spec = AgentSpec.from_record(agent.state.spec | {"texts": setup.spec.texts})
    sampling = choose_sampling(Settings().changed(evaluate={"temperature": config.temperature}), evaluating=True)

    def load() -> Player:
        from mage_pipeline.engines.transformers_engine import second_engine

        engine = second_engine(agent.weights.model, setup.settings.model)
        return with_extensions(model_player(spec, engine, agent.weights, sampling))

    return _Lazy(spec, load)


def _chat_player(setup: GameSetup, name: str, config: ChatConfig) -> Player:
    spec = replace(setup.chat_spec, memory=config.memory or setup.chat_spec.memory)

    def load() -> Player:
        from mage_pipeline.extensions.chat import ChatPlayer  # The openai client is slow to import.

        return ChatPlayer(spec, name, config, setup.work / "chat")

    return _Lazy(spec, load)


class _Lazy(Wrapper):
    """A player that is loaded when it first plays. Trials that come from a cache then need no model and no key."""

    def __init__(self, spec: AgentSpec, load: Callable[[], Player]) -> None:
        self.spec, self._load = spec, load

    @cached_property
    def player(self) -> Player:  # type: ignore[override]
        return self._load()
