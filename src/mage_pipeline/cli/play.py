"""The command that puts a person in a seat."""

import os
from collections.abc import Sequence
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from random import Random
from typing import Annotated

import typer

from mage_pipeline.cli.options import PARAMS, Episodes, OtherGame, Params, load_with, only_game
from mage_pipeline.core.rollout import play_episode, write_notes
from mage_pipeline.core.types import Decision, Episode, Matchup, Player, Trial, Turn
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.seeds import derive, world_seed
from mage_pipeline.errors import InputError, blaming, exit_on_error
from mage_pipeline.experiment import GameSetup
from mage_pipeline.experiment.heldout import require_teachable
from mage_pipeline.experiment.trials import load_player
from mage_pipeline.extensions.demonstrations import Demonstration, ShownEpisode, add_demonstration, read_demonstrations
from mage_pipeline.log import printable


def play(
    params: Params = PARAMS,
    against: Annotated[
        str | None, typer.Option(help="As eval's --agent. By default, a secret training opponent.")
    ] = None,
    env: OtherGame = None,
    seat: Annotated[int | None, typer.Option(min=0, help="Yours, from 0. By default, the agent's first.")] = None,
    episodes: Episodes = None,
    seed: Annotated[int | None, typer.Option(help="To play the same deals again.")] = None,
    record: Annotated[Path | None, typer.Option(help="A file of demonstrations to add this trial to.")] = None,
) -> None:
    """Play a trial by hand. A model opponent shows you its reflections."""
    from mage_pipeline.evaluation.evaluate import find_player

    with exit_on_error():
        setup = only_game(experiment := load_with(params, env, episodes=episodes))
        game, settings, pool = setup.game, setup.settings, setup.pool("train") or setup.pool("heldout")
        if (seat := game.seats[0] if seat is None else seat) >= game.environment.seats:
            raise InputError(f"--seat: this game has no seat {seat}. Seats count from 0.")
        seed = Random().getrandbits(32) if seed is None else seed
        name = against or Random(seed).choices(pool, [entry.weight for entry in pool])[0].name
        if record:
            _check_recording(record, setup, name)
        # What is recorded will be trained on, so it must not be a deal or task that evaluation may draw.
        world = world_seed(seed, evaluation=not record)
        matchup = Matchup(0, 0, "train", name, seat, world, derive(seed), settings.env.name)
        with closing(AutoEngine(settings)) as engine:
            opponent = load_player(setup, engine, find_player(experiment, name, "--against"))
            trial = Trial(matchup, game, Person(), opponent, head_to_head=True)
            _show(game.environment.rules)
            try:
                _narrate(trial, settings.evaluation_episodes, settings.rollout.style == "reasoning")
            except (EOFError, KeyboardInterrupt):
                print()
        rewards = " ".join(f"{episode.reward:+g}" for episode in trial.agent.episodes)
        _show(f"\nYour rewards: {rewards or 'none'}. You played {name}, with seed {seed}.")
        if record:
            _record(record, game, trial.agent.episodes, seed)


def _narrate(trial: Trial, episodes: int, shows_reasoning: bool) -> None:
    """Play the trial, with each episode's result and the opponent's reflections shown as they come."""
    for episode in range(episodes):
        if episode > 0 and trial.opponent in trial.seats and trial.opponent.memory.takes_notes:
            write_notes([trial], episode)
            step = trial.opponent.steps[-1]
            whole_reply = (shows_reasoning and not step.turn) or not step.answer
            _show(f"Your opponent reflects: {step.reply if whole_reply else step.answer}")
        print(f"\nEpisode {episode + 1} of {episodes}")
        play_episode([trial], episode)
        _show(trial.agent.episodes[-1].recap)


def _check_recording(path: Path, setup: GameSetup, opponent: str) -> None:
    """Refuse before anyone has played, so that no trial is lost."""
    with blaming("--record"):
        require_teachable(setup, opponent)
        if path.exists():
            read_demonstrations(path, setup.game)
        elif not os.access(path.parent, os.W_OK):
            raise InputError(f"cannot write to the folder {path.parent}.")


def _record(path: Path, game: Game, episodes: Sequence[Episode], seed: int) -> None:
    # The moves cannot tell of an episode that the opponent lost by its invalid replies.
    if whole := list(takewhile(lambda episode: episode.out_of_turns in (None, episode.seat), episodes)):
        shown = Demonstration(
            game=game.config.name,
            options=game.config.options,
            opponent=whole[0].opponent,
            seat=whole[0].seat,
            seed=seed,
            redeal=game.redeal,
            episodes=tuple(ShownEpisode(moves=tuple(episode.actions)) for episode in whole),
        )
        add_demonstration(path, shown)
    _show(f"Episodes added to {path}: {len(whole)}.")


class Person(Player):
    def act(self, turns: Sequence[Turn]) -> list[Decision]:
        return [Decision(self._choose(turn)) for turn in turns]

    def _choose(self, turn: Turn) -> str:
        if turn.situation.observation:
            _show(turn.situation.observation)
        prompt = (
            f"Your move ({' | '.join(turn.situation.actions)}): "
            if turn.situation.actions and turn.game.lists_actions
            else "Your move: "
        )
        while (action := turn.game.read_action(input(printable(prompt)))) is None:
            print("That is not a legal move.")
        return action


def _show(text: str) -> None:
    print(printable(text))
