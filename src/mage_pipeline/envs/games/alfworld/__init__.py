"""The game, and its families of tasks."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Literal, Self

from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.config.installation import require_extra
from mage_pipeline.config.validation import Name
from mage_pipeline.envs.base import Family, Opponent, Puzzle
from mage_pipeline.envs.games.alfworld.samples import TASK_TYPES, write_samples
from mage_pipeline.errors import InputError
from mage_pipeline.storage.files import FORMAT, digest_of, read_json, read_record, write_json

_GAME_FILES, _INDEX, _MOST_STEPS = "*/**/game.tw-pddl", "games.json", 50


class Chores(Family):
    split: Literal["train", "valid_seen", "valid_unseen"] = "train"
    task: Literal["any", "pick", "look", "clean", "heat", "cool", "pick_two"] = "any"

    def overlaps(self, other: Self) -> bool:
        return self.split == other.split and (self.task == other.task or "any" in (self.task, other.task))


class AlfWorld(Puzzle):
    class Options(Section):
        data: Name | None = None
        """The folder that `alfworld-download` has filled. Without it, a few generated houses."""

    max_turns = 10
    can_run_out = True
    reward_range = (0, 10)
    title = "A chore in a house."
    rules = (
        "You have a chore to do in a house, and give one command a turn. You must go to a place before you can use it, "
        "open what is closed before you can see inside, and can carry one thing at a time. A sink cleans, a microwave "
        "heats and a fridge cools what you carry. To look at a thing under a lamp, carry it there and use the lamp."
    )
    action_opener = ">"

    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        "chores": Chores,
        **{task: Chores.model_validate({"task": task}) for task in TASK_TYPES},
        "seen": Chores(split="valid_seen"),
        "unseen": Chores(split="valid_unseen"),
    }
    train_pool = tuple(OpponentConfig(name=task) for task in TASK_TYPES)
    heldout_pool = (OpponentConfig(name="seen"), OpponentConfig(name="unseen"))

    def digest_data(self) -> str:
        require_extra("alfworld", "alfworld", "textworld", "fast_downward")
        if not self.options.data:
            return "samples"  # The code that makes them is in the digest of the game.
        root = self._root(Path())
        # Sizes stand in for contents, which run to gigabytes.
        if not (sizes := {str(file.relative_to(root)): file.stat().st_size for file in root.glob(_GAME_FILES)}):
            raise InputError(
                f"env.options.data: there are no games under {root}. Run `alfworld-download`, and name the folder "
                "that it fills. Without this key, a few generated houses are used."
            )
        return digest_of(sizes)

    def prepare(self, folder: Path) -> None:
        root, tasks, games = self._root(folder), {name: task for task, name in TASK_TYPES.items()}, []
        if not self.options.data:
            write_samples(root)
        for file in sorted(root.glob(_GAME_FILES)):
            path, about = file.relative_to(root), file.with_name("traj_data.json")
            if about.exists() and not any(word in str(path) for word in ("movable", "Sliced")):
                task = tasks.get(read_json(about).get("task_type"))
                if task and read_json(file).get("solvable"):
                    games.append({"split": path.parts[0], "task": task, "file": path.as_posix()})
        write_json(folder / _INDEX, {"format": FORMAT, "games": games})

    def reset(self, seed: int) -> None:
        from mage_pipeline.envs.games.alfworld.engine import enter  # It needs the extra.

        self.visit = enter(self._root(self.data) / Random(seed).choice(_games(self.data, self.family)))
        self._intro = self.visit.text
        self.steps: list[tuple[str, str]] = []

    def to_move(self) -> int | None:
        return None if self.visit.won or len(self.steps) == _MOST_STEPS else 0

    def observe(self, seat: int) -> str:
        return "\n".join([self._intro, *(f"> {command}\n{text}" for command, text in self.steps)])

    def anchor(self, seat: int) -> str:
        return self.visit.text

    def legal_actions(self) -> Sequence[str]:
        return self.visit.commands

    def step(self, action: str) -> None:
        from mage_pipeline.envs.games.alfworld.engine import follow

        self.visit = follow(self.visit, action)
        self.steps.append((action, self.visit.text))

    def score(self, seat: int) -> float:
        return 10.0 * self.visit.won

    def recap(self, seat: int) -> str:
        return f"{self.observe(seat)}\n{'I won.' if self.visit.won else 'The chore was not done.'}"

    def fact(self, seat: int) -> str:
        return f"I began with {self.steps[0][0]}." if self.steps else ""

    def _root(self, prepared: Path) -> Path:
        return Path(os.path.expandvars(self.options.data or prepared), "json_2.1.1").expanduser()


@lru_cache(maxsize=64)
def _games(prepared: Path, family: Any) -> list[str]:
    games = read_record(prepared / _INDEX)["games"]
    files = [game["file"] for game in games if game["split"] == family.split and family.task in ("any", game["task"])]
    if not files:
        raise InputError(f"env.options.data: it has no game of the task '{family.task}' in {family.split}.")
    return files
