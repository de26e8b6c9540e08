"""Who plays in the league. A checkpoint enters with its own prompts, memory and reply style."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from mage_pipeline.config.sections import AgentConfig, ChatConfig
from mage_pipeline.errors import InputError
from mage_pipeline.experiment import Experiment, GameSetup
from mage_pipeline.league.ledger import Ledger
from mage_pipeline.storage.agents import digest_agent
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import (
    FORMAT,
    digest_of,
    read_record,
    remove,
    replacing,
    write_json,
)

RECORD = "entrant.json"


@dataclass(frozen=True)
class Entrant:
    id: str
    """The digest of all that decides how it plays."""
    name: str
    kind: Literal["checkpoint", "script", "chat", "agent"]
    folder: Path | None = None
    published: str = ""
    run: str = ""
    iteration: int = 0
    seats: Sequence[int] = (0, 1)
    """The seats that a checkpoint was trained in."""
    opponent: str = ""
    """Where the agent has one seat, the name of the pool's opponent that this entrant puts into the other."""


def league_games(experiment: Experiment) -> list[GameSetup]:
    """The games that have a league: those for two. A held-out game stays out, so that it chooses no champion."""
    return [setup for setup in experiment.trained_games if setup.game.environment.seats == 2]


def publish(setup: GameSetup, checkpoint: Checkpoint, run: str) -> None:
    """Leave a copy of the checkpoint, without its optimiser, for the next league to find."""
    settings, ledger, state = setup.settings, Ledger(setup), checkpoint.read_state()
    state = replace(state, spec=setup.spec.with_hyperparameters(state.hyperparameters).to_record())
    digest = digest_agent(checkpoint, state)
    if (ledger.entrants / digest).exists() or (ledger.inbox / digest).exists():
        return
    with replacing(ledger.open_inbox() / digest) as draft:
        checkpoint.copy_agent(Checkpoint(draft), state)
        name = f"seed{settings.seed}-it{state.iteration}-{digest[:6]}"
        record = {"name": name, "run": run, "published": datetime.now(UTC).isoformat(), "seats": setup.game.seats}
        write_json(draft / RECORD, {"format": FORMAT, **record})
    _trim_inbox(ledger, run, settings.league.max_checkpoints)


def _trim_inbox(ledger: Ledger, run: str, keep: int) -> None:
    """Keep only a run's newest copies. Older ones would retire unplayed, and without a league would fill the disk."""
    own = sorted(
        (entrant for entrant in map(_read, _folders(ledger.inbox)) if entrant.run == run),
        key=lambda entrant: entrant.published,
    )
    for folder in (ledger.inbox / entrant.id for entrant in own[:-keep]):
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
    """The checkpoints that have entered the league, newest first."""
    return sorted(
        map(_read, _folders(ledger.entrants)), key=lambda entrant: (entrant.published, entrant.id), reverse=True
    )


def _read(folder: Path) -> Entrant:
    try:
        record, iteration = read_record(folder / RECORD), Checkpoint(folder).peek()["iteration"]
        published, run, seats = record["published"], record["run"], record.get("seats", Entrant.seats)
        return Entrant(folder.name, record["name"], "checkpoint", folder, published, run, iteration, seats)
    except (InputError, KeyError):  # Seating it will fail, and say why.
        return Entrant(folder.name, folder.name, "checkpoint", folder)


def _folders(parent: Path) -> list[Path]:
    return [folder for folder in parent.glob("[0-9a-f]" * 20) if folder.is_dir()]


def regulars(setup: GameSetup) -> list[Entrant]:
    """The scripts and frozen models, anchor first. Held-out opponents stay out unless named, to choose no champion."""
    league, guests = setup.settings.league, [entry.name for entry in setup.pool("guests")]
    usual = [*(entry.name for entry in setup.pool("train")), *guests]
    names, anchor = dict.fromkeys(usual if league.players is None else league.players), league.anchor
    if len(setup.game.seats) == 2:
        return [_regular(setup, name) for name in {anchor: None} | names]
    # With two roles, the anchor and the guests take the agent's, and the others are there to be played against.
    entrants = [_regular(setup, name) for name in dict.fromkeys([anchor, *filter(guests.__contains__, names)])]
    if not (opponents := [name for name in names if name not in guests]):
        raise InputError("league.players: the agent plays one seat, so name an opponent for the other.")
    for name in opponents:
        entrant, label = _regular(setup, name), f"{name} as opponent" if name == anchor else name
        entrants.append(replace(entrant, id=digest_of(entrant.id, "opponent"), name=label, opponent=name))
    return entrants


def _regular(setup: GameSetup, name: str) -> Entrant:
    player = setup.game.opponent(name, "league.players")
    known = name, type(player).__name__
    if isinstance(player, ChatConfig):
        return Entrant(digest_of(*known, player.identity, setup.spec.memory), name, "chat")
    if isinstance(player, AgentConfig):
        return Entrant(digest_of(*known, player.identity), name, "agent")
    return Entrant(digest_of(*known, player.model_dump(mode="json")), name, "script")
