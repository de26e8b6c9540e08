"""A trained agent in your own program."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import NonNegativeInt

from mage_pipeline.config import Section, Settings
from mage_pipeline.engines import Sampling
from mage_pipeline.engines.selection import OnDemand
from mage_pipeline.envs.reading import read_choice
from mage_pipeline.errors import InputError
from mage_pipeline.experiment import load_experiment
from mage_pipeline.files import FORMAT, read_record, write_json
from mage_pipeline.models.checkpoint import CheckpointState
from mage_pipeline.models.loading import load_codec
from mage_pipeline.ownership import is_record, require_own_file
from mage_pipeline.prompts import Memory, Situation, Template
from mage_pipeline.rollout.agents import seat_model
from mage_pipeline.rollout.bank import open_bank
from mage_pipeline.rollout.manner import manner_of, stored_templates
from mage_pipeline.rollout.players import Ask
from mage_pipeline.rollout.reflection import write_notes
from mage_pipeline.rollout.trial import remembered
from mage_pipeline.seeds import derive
from mage_pipeline.validation import parse


class _Briefing(NamedTuple):
    settings: Settings
    templates: Mapping[str, Template]


class _Saved(Section):
    format: int
    series: NonNegativeInt
    turn: NonNegativeInt
    episodes: tuple[Memory, ...]
    tried: tuple[tuple[str, str, NonNegativeInt], ...]


class Agent:
    """Plays one series of episodes at a time, with the prompts and the kind of memory that it was trained with.

    In the first `explore` episodes of a series, it chooses only among the actions that it has tried least often
    after the same observation. Where no actions are listed, it samples at temperature 1 without truncation.
    `params` names a params file whose game, prompts and memory replace those that the checkpoint holds.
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
    ) -> None:
        folder = Path(checkpoint).absolute()
        state = CheckpointState.read(folder)
        manner = manner_of(load_experiment(params)) if params else state.manner
        if not manner:
            raise InputError(f"{checkpoint} holds no prompts. Give `params` the file that it was trained with.")
        if explore < 0:
            raise InputError("explore: should be a number of episodes, 0 or more.")
        settings = parse(Settings, manner["settings"]).changed(
            model={"device": device}, rollout={"engine": "transformers"}, evaluate={"temperature": temperature}
        )
        briefing = _Briefing(settings, stored_templates(manner["prompts"], manner["texts"]))
        engine, bank = OnDemand(settings, state.model, folder), open_bank(folder, settings.bank.shown)
        self._player = seat_model(briefing, engine, load_codec(state.model), evaluation=True, bank=bank)
        self._sampling, self._trial, self._explore, self._seed = self._player.sampling, settings.trial, explore, seed
        self._episodes: list[Memory] = []
        self._tried: Counter[tuple[str, str]] = Counter()
        self._series, self._turn, self._retry = 0, 0, False

    @property
    def notes(self) -> list[str]:
        """Those of this series, oldest first."""
        return [past.note for past in self._episodes if past.note]

    def act(self, observation: str, actions: Sequence[str] = ()) -> str | None:
        """One of `actions`, or free text if there are none. None if the reply named no action: you may ask again."""
        if isinstance(actions, str) or not all(isinstance(text, str) for text in (observation, *actions)):
            raise InputError("act takes a text, and a list of texts.")
        offered, exploring = tuple(dict.fromkeys(actions)), len(self._episodes) < self._explore
        if exploring and offered:
            fewest = min(self._tried[observation, action] for action in offered)
            offered = tuple(action for action in offered if self._tried[observation, action] == fewest)
        situation = Situation(
            len(self._episodes), remembered(self._episodes, self._trial), observation, offered, self._retry
        )
        ask = Ask(
            situation, self._draw("play", self._turn), lambda text: read_choice(text, offered) if offered else text
        )
        self._player.sampling = Sampling() if exploring and not offered else self._sampling
        [reply] = self._player.ask("play", [ask])
        if reply.status == "overflow":
            raise InputError("the observation is too long for the prompt that this agent was trained with.")
        self._turn, self._retry = self._turn + 1, reply.answer is None
        if exploring and reply.answer:
            self._tried[observation, reply.answer] += 1
        return reply.answer

    def end_episode(self, recap: str) -> None:
        """`recap`: what the agent saw and how it ended, in the words of the game that it was trained on."""
        if not isinstance(recap, str):
            raise InputError("end_episode takes a text.")
        self._episodes.append(Memory(len(self._episodes), recap, ""))
        self._turn, self._retry = 0, False

    def reflect(self) -> str | None:
        """Write and keep a note on the last episode. None if it wrote none, or was trained without notes."""
        if not self._episodes:
            raise InputError("there is no episode to reflect on. Call end_episode first.")
        if not self._trial.reflects:
            return None
        *earlier, last = self._episodes
        situation = Situation(len(self._episodes), remembered(earlier, self._trial), recap=last.recap)
        self._player.sampling = self._sampling
        [replies] = write_notes(self._player, [situation], [self._draw("reflect")])
        note = next((reply.answer for reply in reversed(replies) if reply.answer), None)
        self._episodes[-1] = last._replace(note=note or "")
        return note

    def forget(self) -> None:
        """Start a new series, as against a new opponent."""
        self._episodes, self._tried = [], Counter()
        self._series, self._turn, self._retry = self._series + 1, 0, False

    def save_memory(self, path: Path | str) -> None:
        require_own_file(Path(path), lambda file: is_record(file, "tried"))
        tried = tuple((*key, count) for key, count in self._tried.items())
        saved = _Saved(format=FORMAT, series=self._series, turn=self._turn, episodes=tuple(self._episodes), tried=tried)
        write_json(Path(path), saved.model_dump(mode="json"))

    def load_memory(self, path: Path | str) -> None:
        saved = parse(_Saved, read_record(Path(path)), str(path))
        self._episodes, self._tried = [*saved.episodes], Counter({(seen, action): n for seen, action, n in saved.tried})
        self._series, self._turn, self._retry = saved.series, saved.turn, False

    def _draw(self, *place: int | str) -> int:
        return derive(self._seed, self._series, len(self._episodes), *place)
