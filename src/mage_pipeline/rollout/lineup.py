"""From an experiment's names and checkpoints to the players in the seats."""

from dataclasses import replace
from functools import cache

from mage_pipeline.config.games import prefix
from mage_pipeline.config.sections import ChatConfig, Settings
from mage_pipeline.engines import Engine, Sampling
from mage_pipeline.engines.chat import ChatModel
from mage_pipeline.envs.pools import SNAPSHOT
from mage_pipeline.envs.registry import random_player
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.rollout.matchups import Shard
from mage_pipeline.rollout.players import Player, ScriptedPlayer
from mage_pipeline.rollout.records import TrialRecords
from mage_pipeline.rollout.speakers import ChatPlayer, ModelPlayer
from mage_pipeline.rollout.spec import AgentSpec
from mage_pipeline.rollout.trials import Panel, Referee
from mage_pipeline.storage.checkpoint import Weights

Contestant = Weights | str | None
"""Who plays as the agent: a model, a scripted player or chat model by its name, or None for random play."""


def choose_sampling(settings: Settings, evaluating: bool) -> Sampling:
    if evaluating:
        return Sampling(settings.evaluate.temperature, settings.evaluate.top_p, settings.evaluate.top_k)
    return Sampling(settings.rollout.temperature)  # The learner could not give a truncated distribution its gradient.


def load_model_player(spec: AgentSpec, engine: Engine, weights: Weights, sampling: Sampling) -> ModelPlayer:
    from mage_pipeline.models.loading import load_tokenizer  # Scripted players need not wait for torch.

    return ModelPlayer(spec, engine, load_tokenizer(weights.model), sampling, weights)


def load_player(experiment: Experiment, engine: Engine, contestant: Contestant, evaluating: bool = True) -> Player:
    """A checkpoint plays by the experiment's spec, but a learner of a population keeps its temperature and prompts."""
    if contestant is None:
        return ScriptedPlayer(random_player(experiment.game.environment))
    if isinstance(contestant, str):
        return _load_by_name(experiment, contestant, experiment.chat_spec)
    traits = contestant.checkpoint.traits if contestant.checkpoint else {}
    sampling = choose_sampling(experiment.settings.with_traits(traits), evaluating)
    return load_model_player(experiment.spec.with_traits(traits), engine, contestant, sampling)


def against_pool(experiment: Experiment, agent: Player) -> Referee:
    """A referee for the agent against the experiment's opponents, and against its own snapshots."""

    @cache
    def opponent(name: str) -> Player:
        if not (own := name.removeprefix(prefix(experiment.game.label))).startswith(SNAPSHOT):
            return _load_by_name(experiment, name, replace(experiment.chat_spec, memory="none"))
        assert isinstance(agent, ModelPlayer) and agent.weights and agent.weights.checkpoint
        snapshot = agent.weights.checkpoint.snapshot(int(own.removeprefix(SNAPSHOT)))
        return load_player(experiment, agent.engine, Weights(agent.weights.model, snapshot), evaluating=False)

    return Referee(experiment.game, agent, opponent, experiment.settings.trial.stop_on_success)


def load_panel(
    experiment: Experiment,
    engine: Engine,
    contestant: Contestant,
    evaluating: bool,
    shard: Shard | None = None,
    records: TrialRecords | None = None,
) -> Panel:
    """The referees for a contestant in all the games that the experiment trains on, or in its only one."""
    referees, records = [], records or TrialRecords()
    for label, part in (experiment.trained_parts or experiment.parts).items():
        referee = against_pool(part, load_player(part, engine, contestant, evaluating))
        referees.append(replace(referee, shard=shard, records=records, prefix=prefix(label)))
    return Panel(referees)


def _load_by_name(experiment: Experiment, name: str, chat_spec: AgentSpec) -> Player:
    opponent = experiment.game.opponent(name, "the player")
    if isinstance(opponent, ChatConfig):
        return ChatPlayer(chat_spec, ChatModel(name, opponent, experiment.work / "chat"))
    return ScriptedPlayer(opponent)
