"""Who plays in the league. A checkpoint enters with its own prompts, memory and reply style."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from mage_pipeline.config import ChatConfig
from mage_pipeline.errors import InputError
from mage_pipeline.experiment import Experiment
from mage_pipeline.files import (
    FORMAT,
    digest_of,
    digest_path,
    read_record,
    remove,
    replacing,
    write_json,
)
from mage_pipeline.league.ledger import Ledger
from mage_pipeline.models.checkpoint import BANK, STATE, CheckpointState, copy_agent, digest_weights
from mage_pipeline.rollout.manner import as_learner, manner_of

RECORD = "entrant.json"


@dataclass(frozen=True)
class Entrant:
    id: str
    """The digest of all that decides how it plays."""
    name: str
    kind: Literal["checkpoint", "script", "chat"]
    folder: Path | None = None
    published: str = ""
    run: str = ""
    iteration: int = 0


def publish(experiment: Experiment, checkpoint: Path, run: str) -> None:
    """Leave a copy, without the optimiser, for the next league to find."""
    settings, ledger, state = experiment.settings, Ledger(experiment), CheckpointState.read(checkpoint)
    state = replace(state, manner=manner_of(as_learner(experiment, state.traits)))
    bank = [digest_path(checkpoint / BANK)] if (checkpoint / BANK).exists() else []
    digest = digest_of(digest_weights(checkpoint), state.model, state.manner, *bank)
    if (ledger.entrants / digest).exists() or (ledger.inbox / digest).exists():
        return
    with replacing(ledger.open_inbox() / digest) as draft:
        copy_agent(checkpoint, draft, state)
        name = f"seed{settings.seed}-it{state.iteration}-{digest[:6]}"
        record = {"name": name, "run": run, "published": datetime.now(UTC).isoformat()}
        write_json(draft / RECORD, {"format": FORMAT, **record})
    _trim_inbox(ledger, run, settings.league.max_checkpoints)


def _trim_inbox(ledger: Ledger, run: str, keep: int) -> None:
    """A run's older copies would retire unplayed. Without a league, they would fill the disk."""
    own = sorted(
        (each for each in map(_read, _folders(ledger.inbox)) if each.run == run), key=lambda each: each.iteration
    )
    for folder in (ledger.inbox / each.id for each in own[:-keep]):
        with suppress(FileNotFoundError):  # A league has just taken it.
            remove(folder.rename(folder.with_name(f".{folder.name}.old")))


def admit(ledger: Ledger) -> None:
    ledger.entrants.mkdir(parents=True, exist_ok=True)
    for folder in _folders(ledger.inbox):
        with suppress(FileNotFoundError):  # Its run has just trimmed it.
            if (ledger.entrants / folder.name).exists():
                remove(folder)
            else:
                folder.rename(ledger.entrants / folder.name)


def checkpoints(ledger: Ledger) -> list[Entrant]:
    """Newest first."""
    return sorted(map(_read, _folders(ledger.entrants)), key=lambda each: (each.published, each.id), reverse=True)


def _read(folder: Path) -> Entrant:
    try:
        record, iteration = read_record(folder / RECORD), read_record(folder / STATE)["iteration"]
        return Entrant(folder.name, record["name"], "checkpoint", folder, record["published"], record["run"], iteration)
    except (InputError, KeyError):  # Seating it will fail, and say why.
        return Entrant(folder.name, folder.name, "checkpoint", folder)


def _folders(parent: Path) -> list[Path]:
    return [folder for folder in parent.glob("[0-9a-f]" * 20) if folder.is_dir()]


def regulars(experiment: Experiment) -> list[Entrant]:
    """The anchor first. Held-out opponents stay out unless named, since they would help to choose the champion."""
    league = experiment.settings.league
    usual = [each.name for each in (*experiment.pool("train"), *experiment.pool("guests"))]
    entrants = []
    for name in dict.fromkeys([league.anchor, *(usual if league.players is None else league.players)]):
        player = experiment.player(name, "league.players")
        is_chat = isinstance(player, ChatConfig)
        options = player.model_dump(mode="json", exclude=ChatConfig.limits if is_chat else None)
        manner = [experiment.settings.trial.memory] if is_chat else []
        entrants.append(
            Entrant(digest_of(name, type(player).__name__, options, *manner), name, "chat" if is_chat else "script")
        )
    return entrants
