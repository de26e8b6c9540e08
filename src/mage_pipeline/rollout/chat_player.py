"""A chat model in a seat. It reasons freely and tags its answer, and is never trained."""

from collections.abc import Sequence

from mage_pipeline.config import ChatConfig
from mage_pipeline.engines.chat import ChatModel
from mage_pipeline.envs import Opponent
from mage_pipeline.experiment import Experiment
from mage_pipeline.rollout.players import Ask, Player, ScriptedPlayer, Speaker, status_of
from mage_pipeline.rollout.styles import TAGS, last_tag
from mage_pipeline.tables import Phase, Reply, Stop


class ChatPlayer(Speaker):
    def __init__(self, experiment: Experiment, name: str, settings: ChatConfig) -> None:
        super().__init__(experiment)
        self.templates, self.temperature = experiment.chat_templates, settings.temperature
        self.model = ChatModel(name, settings, experiment.work / "chat")

    def ask(self, phase: Phase, asks: Sequence[Ask]) -> list[Reply]:
        prompts = [(self.templates[phase].render(ask.situation), ask.seed) for ask in asks]
        replies = []
        for ask, (prompt, _), reply in zip(asks, prompts, self.model.ask(prompts), strict=True):
            said = last_tag(reply.text, TAGS[phase])
            answer = None if said is None else ask.accept(said)
            stop: Stop = "length" if reply.cut_off else "stop"
            replies.append(
                Reply(
                    prompt=prompt,
                    prompt_ids=(),
                    trimmed=0,
                    choices=(),
                    temperature=self.temperature,
                    reply=reply.text,
                    reply_ids=(),
                    logprobs=(),
                    stop=stop,
                    status=status_of(stop, answer),
                    answer=answer,
                )
            )
        return replies


def seat_opponent(experiment: Experiment, name: str, opponent: Opponent | ChatConfig) -> Player:
    return ChatPlayer(experiment, name, opponent) if isinstance(opponent, ChatConfig) else ScriptedPlayer(opponent)
