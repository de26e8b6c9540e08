"""A trained agent in your own program."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from pydantic import NonNegativeInt

from mage_pipeline.config import Section, Settings
from mage_pipeline.config.validation import parse
from mage_pipeline.core.memory import Memory
from mage_pipeline.core.types import Step, Turn
from mage_pipeline.engines import Sampling
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.engines.futures import wait
from mage_pipeline.envs import Environment
from mage_pipeline.envs.reading import read_choice
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import InputError
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.experiment.trials import choose_sampling, model_player, with_extensions
from mage_pipeline.extensions.tools import WithTools
from mage_pipeline.prompts import PastEpisode, Situation
from mage_pipeline.prompts.spec import AgentSpec
from mage_pipeline.storage.agents import FrozenAgent
from mage_pipeline.storage.files import FORMAT, read_record, write_json
from mage_pipeline.storage.ownership import is_record, require_own_file


class _Saved(Section):
    format: int
    series: NonNegativeInt
    turn: NonNegativeInt
    episodes: tuple[PastEpisode, ...]
    tried: tuple[tuple[str, str, NonNegativeInt], ...]


def _choose_spec(record: Mapping[str, Any], params: Path | str | None, game: str | None) -> AgentSpec:
    if params:
        specs = {setup.label: setup.spec for setup in load_experiment(params).games}
    else:
        specs = {
            label: AgentSpec.from_record({**record, "texts": texts})
            for label, texts in record.get("games", {"": record["texts"]}).items()
        }
    if (label := game or ("" if len(specs) > 1 else next(iter(specs)))) not in specs:
        raise InputError(
            f"game: should be one of {', '.join(specs)}." if all(specs) else "game: there is only one. Leave it out."
        )
    return specs[label]


class _HostGame(NamedTuple):
    """All that a player needs of a game that runs in the user's own program."""

    actions: Sequence[str]
    opponents: Sequence[str] = ()
    max_tool_calls: int = Environment.max_tool_calls
    tool_timeout: float = 0  # A time limit would take a signal from that program.

    def read_action(self, text: str) -> str | None:
        return read_choice(text, self.actions) if self.actions else text


class Agent:
    """Plays one series of episodes at a time, with the prompts and the kind of memory that it was trained with.

    In the first `explore` episodes of a series, it chooses only among the actions that it has tried least often
    after the same observation. Where no actions are listed, it samples at temperature 1 without truncation.
    `params` names a params file whose game, prompts and memory replace those that the checkpoint holds.
    Where either has several games, `game` is the label of the one to play.
    """

    def __init__(
        self,
        checkpoint: Path | str,
        *,
        explore: int = 0,
        seed: int = 0,
        temperature: float = 0.7,
        device: str = "auto",
        params: Path | str | None = None,
        game: str | None = None,
    ) -> None:
        self._frozen = frozen = FrozenAgent(checkpoint)
        if not (params or frozen.state.spec):
            raise InputError(f"{checkpoint} holds no prompts. Give `params` the file that it was trained with.")
        if explore < 0:
            raise InputError("explore: should be a number of episodes, 0 or more.")
        spec = _choose_spec(frozen.state.spec, params, game)
        settings = Settings().changed(
            model={"device": device}, rollout={"engine": "transformers"}, evaluate={"temperature": temperature}
        )
        self._sampling, self._explore, self._seed = choose_sampling(settings, evaluating=True), explore, seed
        self._model = model_player(spec, AutoEngine(settings), frozen.weights, self._sampling)
        self._player = with_extensions(self._model)
        self._memory = Memory(spec)
        self._tried: Counter[tuple[str, str]] = Counter()
        self._series, self._turn, self._retry = 0, 0, False

    @property
    def notes(self) -> list[str]:
        """The notes of this series, oldest first."""
        return [past.note for past in self._memory.episodes if past.note]

    def act(
        self, observation: str, actions: Sequence[str] = (), tools: Sequence[Callable[..., Any]] = ()
    ) -> str | None:
        """One of `actions`, or free text if there are none. None if the reply named no action: you may ask again.

        In the `reasoning` style, it may first call the `tools`.
        """
        if isinstance(actions, str) or not all(isinstance(text, str) for text in (observation, *actions)):
            raise InputError("act takes a text, and a list of texts.")
        offered, episode = tuple(dict.fromkeys(actions)), len(self._memory.episodes)
        exploring = episode < self._explore
        if exploring and offered:
            fewest = min(self._tried[observation, action] for action in offered)
            offered = tuple(action for action in offered if self._tried[observation, action] == fewest)
        situation = Situation(episode, self._memory.shown(episode), observation, offered, self._retry)
        self._model.sampling = Sampling() if exploring and not offered else self._sampling
        reply = self._reply(situation, {function.__name__: function for function in tools})
        if reply.status == "overflow":
            raise InputError("the observation is too long for the prompt that this agent was trained with.")
        self._turn, self._retry = self._turn + 1, reply.answer is None
        if exploring and reply.answer:
            self._tried[observation, reply.answer] += 1
        return reply.answer

    def end_episode(self, recap: str, note: str = "") -> None:
        """End the episode. `recap` says what the agent saw and how it ended, in the words of its training game.

        A `note` that it wrote on this episode before takes the place of `reflect`.
        """
        if not (isinstance(recap, str) and isinstance(note, str)):
            raise InputError("end_episode takes a text.")
        self._memory.add(recap)
        self._memory.note(note)
        self._turn, self._retry = 0, False

    def reflect(self) -> str | None:
        """Write and keep a note on the last episode. None if it wrote none, or was trained without notes."""
        if not self._memory.episodes:
            raise InputError("there is no episode to reflect on. Call end_episode first.")
        if not self._memory.takes_notes:
            return None
        self._model.sampling = self._sampling
        [replies] = self._player.write_notes([self._memory.looking_back()], [self._draw("reflect")])
        note = next((reply.answer for reply in reversed(replies) if reply.answer), None)
        self._memory.note(note or "")
        return note

    def forget(self) -> None:
        """Start a new series, as against a new opponent."""
        self._memory.episodes, self._tried = [], Counter()
        self._series, self._turn, self._retry = self._series + 1, 0, False

    def save_memory(self, path: Path | str) -> None:
        require_own_file(Path(path), lambda file: is_record(file, "tried"))
        tried = tuple((*key, count) for key, count in self._tried.items())
        saved = _Saved(
            format=FORMAT, series=self._series, turn=self._turn, episodes=tuple(self._memory.episodes), tried=tried
        )
        write_json(Path(path), saved.model_dump(mode="json"))

    def load_memory(self, path: Path | str) -> None:
        saved = parse(_Saved, read_record(Path(path)), str(path))
        self._memory.episodes, self._tried = (
            [*saved.episodes],
            Counter({(seen, action): n for seen, action, n in saved.tried}),
        )
        self._series, self._turn, self._retry = saved.series, saved.turn, False

    def _reply(self, situation: Situation, tools: Mapping[str, Callable[..., Any]]) -> Step:
        """The first reply that is no call of a tool."""
        player = WithTools(self._player, lambda _: tools) if tools else self._player
        turn = Turn(cast(Environment, _HostGame(situation.actions)), situation, (), self._draw("play", self._turn))
        while (decision := wait(next(iter(player.act([turn]))))).again:
            turn = decision.again
        assert decision.step
        return decision.step

    def _draw(self, *place: int | str) -> int:
        return derive(self._seed, self._series, len(self._memory.episodes), *place)
