"""Population-based training: learners are judged on validation trials, and the weakest copy the strongest."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from math import ceil
from random import Random
from statistics import fmean
from typing import NamedTuple

from mage_pipeline.config import Settings
from mage_pipeline.config.sections import TUNED, Hyperparameters, LearnersConfig
from mage_pipeline.core.types import Metrics, Trial, episodes_of
from mage_pipeline.envs import Environment
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import blaming
from mage_pipeline.prompts import load_template
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import copy_folder


class Child(NamedTuple):
    """Whose weights a learner goes on with, and under which hyperparameters."""

    parent: int
    hyperparameters: Hyperparameters


def load_members(settings: Settings, environment: type[Environment]) -> list[Hyperparameters]:
    members, loaded = settings.learners.members, []
    varied = [name for name in TUNED if any(getattr(member, name) is not None for member in members)]
    usual = {name: getattr(getattr(settings, TUNED[name]), name) for name in varied}
    for index, member in enumerate(members):
        loaded.append(own := usual | member.model_dump(include={*TUNED}, exclude_none=True))
        for phase, path in member.prompts.model_dump(exclude_none=True).items():
            with blaming(f"learners.members[{index}].prompts.{phase}"):
                own.setdefault("prompts", {})[phase] = load_template(path, "", environment).source
    return loaded


def learners_of(checkpoint: Checkpoint) -> list[Checkpoint]:
    """The checkpoint of each learner, by number. The one given is the leader's, and holds the rest."""
    peers = checkpoint.children("peers")
    return [peers.get(number, checkpoint) for number in range(len(peers) + 1)]


def gather(learners: Sequence[Checkpoint], leader: int, into: Checkpoint) -> None:
    """Move the learners' checkpoints into one folder, which then opens as the leader's."""
    learners[leader].folder.rename(into.folder)
    if peers := {number: peer for number, peer in enumerate(learners) if number != leader}:
        state = into.read_state()
        (into.folder / "peers").mkdir()
        for number, peer in peers.items():
            peer.folder.rename(into.folder / "peers" / str(number))
        into.write_state(state)


def describe_learners(checkpoints: Sequence[Checkpoint], rewards: Sequence[float]) -> Metrics:
    metrics = Metrics()
    for number, checkpoint in enumerate(checkpoints):
        tuned = {name: value for name, value in checkpoint.hyperparameters.items() if name in TUNED}
        metrics |= {f"learners/{number}/{name}": value for name, value in (tuned | {"reward": rewards[number]}).items()}
    return metrics


def run_selection(settings: Settings, checkpoints: Sequence[Checkpoint], scores: Sequence[float]) -> Metrics:
    """Overwrite the weakest learners' checkpoints with the strongest's."""
    states, metrics = [checkpoint.read_state() for checkpoint in checkpoints], Metrics()
    seed = derive(settings.seed, "selection", states[0].iteration)
    for number, child in enumerate(
        select(settings.learners, scores, [state.hyperparameters for state in states], seed)
    ):
        metrics |= {f"learners/{number}/validation": scores[number], f"learners/{number}/parent": child.parent}
        if child.parent != number:  # The optimiser and all other state come along.
            copy_folder(checkpoints[child.parent].folder, checkpoints[number].folder)
            state = replace(states[child.parent], learner=number, hyperparameters=child.hyperparameters)
            checkpoints[number].write_state(state)
    return metrics


def select(
    settings: LearnersConfig, scores: Sequence[float], members: Sequence[Hyperparameters], seed: int
) -> list[Child]:
    rng, children = Random(seed), [Child(*pair) for pair in enumerate(members)]
    ranked = sorted(range(len(scores)), key=lambda number: -scores[number])
    count = min(ceil(settings.replace * len(ranked)), len(ranked) // 2)
    for weak in ranked[len(ranked) - count :]:
        parent = rng.choice(ranked[:count])
        if scores[parent] > scores[weak]:
            tuned = [name for name in TUNED if name in members[parent]]
            moved = {name: members[parent][name] * settings.perturb ** rng.choice((-1, 1)) for name in tuned}
            children[weak] = Child(parent, members[parent] | moved)
    return children


def diversity(validations: Iterable[Sequence[Trial]]) -> float:
    """The share of episodes that two learners play differently. They share their draws, so equal learners have 0."""
    moves = [{(row.trial, row.episode): list(row.actions) for row in episodes_of(trials)} for trials in validations]
    return fmean(
        fmean(one.get(place) != other.get(place) for place in one.keys() | other.keys())
        for one, other in combinations(moves, 2)
    )
