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
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.seeds import derive, world_seed
from mage_pipeline.errors import InputError, blaming, exit_on_error
from mage_pipeline.log import printable
from mage_pipeline.rollout.demonstrations import Demonstration, ShownEpisode, add_demonstration, read_demonstrations
from mage_pipeline.rollout.experiment import Experiment, require_teachable
from mage_pipeline.rollout.lineup import load_player
from mage_pipeline.rollout.players import Decision, Player, Turn
from mage_pipeline.rollout.trials import Referee, head_to_head, play_trials
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import Episode, Matchup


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
    from mage_pipeline.evaluation.evaluate import find_contestant

    with exit_on_error():
        experiment = only_game(load_with(params, env, episodes=episodes))
        game, pool, settings = (
            experiment.game,
            experiment.pool("train") or experiment.pool("heldout"),
            experiment.settings,
        )
        if (seat := game.seats[0] if seat is None else seat) >= game.environment.seats:
            raise InputError(f"--seat: this game has no seat {seat}. Seats count from 0.")
        seed = Random().getrandbits(32) if seed is None else seed
        name = against or Random(seed).choices(pool, [entry.weight for entry in pool])[0].name
        if record:
            _check_recording(record, experiment, name)
        # What is recorded will be trained on, so it must not be a deal or task that evaluation may draw.
        world = world_seed(seed, evaluation=not record)
        matchup = Matchup(0, 0, "train", name, seat, world, derive(seed), settings.env.name)
        with closing(AutoEngine(settings)) as engine:
            opponent = load_player(experiment, engine, find_contestant(experiment, name, "--against"))
            referee = Referee(game, Person(), lambda _: opponent, opponent_seed=head_to_head)
            narrator = _Narrator(referee, settings.evaluation_episodes, settings.rollout.style == "reasoning")
            _show(game.environment.rules)
            try:
                play_trials(narrator, Rollouts([matchup]), settings.evaluation_episodes)
            except (EOFError, KeyboardInterrupt):
                print()
        rewards = " ".join(f"{episode.reward:+g}" for episode in narrator.episodes)
        _show(f"\nYour rewards: {rewards or 'none'}. You played {name}, with seed {seed}.")
        if record:
            _record(record, game, narrator.episodes, seed)


def _check_recording(path: Path, experiment: Experiment, opponent: str) -> None:
    """Refuse before anyone has played, so that no trial is lost."""
    with blaming("--record"):
        require_teachable(experiment, opponent)
        if path.exists():
            read_demonstrations(path, experiment.game)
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


class _Narrator:
    """The phases of a trial, with each episode's result and the opponent's reflections shown as they come."""

    def __init__(self, referee: Referee, episodes: int, shows_reasoning: bool) -> None:
        self._referee, self._episodes, self._shows_reasoning = referee, episodes, shows_reasoning
        self.episodes: list[Episode] = []

    def play_episode(self, rollouts: Rollouts, episode: int) -> Rollouts:
        print(f"\nEpisode {episode + 1} of {self._episodes}")
        rollouts = self._referee.play_episode(rollouts, episode)
        self.episodes.append(rollouts.episodes[-1])
        _show(rollouts.episodes[-1].recap)
        return rollouts

    def reflect(self, rollouts: Rollouts, episode: int) -> Rollouts:
        reflected = self._referee.reflect(rollouts, episode)
        for step in reflected.since(rollouts).opponent_notes[-1:]:
            whole_reply = (self._shows_reasoning and not step.turn) or not step.answer
            _show(f"Your opponent reflects: {step.reply if whole_reply else step.answer}")
        return reflected


def _show(text: str) -> None:
    print(printable(text))
