"""The command that puts a person in a seat."""

from collections.abc import Sequence
from contextlib import closing
from random import Random
from typing import Annotated

import typer

from mage_pipeline.cli.options import PARAMS, Episodes, Params, load_with
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.envs.seeds import derive, world_seed
from mage_pipeline.errors import InputError, exit_on_error
from mage_pipeline.log import printable
from mage_pipeline.rollout.lineup import load_player
from mage_pipeline.rollout.players import Decision, Player, Turn
from mage_pipeline.rollout.trials import Referee, head_to_head, play_trials
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import Matchup


def play(
    params: Params = PARAMS,
    against: Annotated[
        str | None, typer.Option(help="As eval's --agent. By default, a secret training opponent.")
    ] = None,
    env: Annotated[str | None, typer.Option(help="Another game than the params file's.")] = None,
    seat: Annotated[int | None, typer.Option(min=0, help="Yours, from 0. By default, the agent's first.")] = None,
    episodes: Episodes = None,
    seed: Annotated[int | None, typer.Option(help="To play the same deals again.")] = None,
) -> None:
    """Play a trial by hand. A model opponent shows you its reflections."""
    from mage_pipeline.evaluation.evaluate import find_contestant

    with exit_on_error():
        experiment = load_with(params, env, episodes=episodes)
        game, pool, settings = experiment.game, experiment.pool("train"), experiment.settings
        if (seat := game.seats[0] if seat is None else seat) >= game.environment.seats:
            raise InputError(f"--seat: this game has no seat {seat}. Seats count from 0.")
        seed = Random().getrandbits(32) if seed is None else seed
        name = against or Random(seed).choices(pool, [entry.weight for entry in pool])[0].name
        matchup = Matchup(0, 0, "train", name, seat, world_seed(seed, evaluation=True), derive(seed), settings.env.name)
        with closing(AutoEngine(settings)) as engine:
            opponent = load_player(experiment, engine, find_contestant(experiment, name, "--against"))
            referee = Referee(game, Person(), lambda _: opponent, opponent_seed=head_to_head)
            narrator = _Narrator(referee, settings.evaluation_episodes, settings.rollout.style == "reasoning")
            _show(game.environment.rules)
            try:
                play_trials(narrator, Rollouts([matchup]), settings.evaluation_episodes)
            except (EOFError, KeyboardInterrupt):
                print()
    _show(f"\nYour rewards: {' '.join(narrator.rewards) or 'none'}. You played {name}, with seed {seed}.")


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
        self.rewards: list[str] = []

    def play_episode(self, rollouts: Rollouts, episode: int) -> Rollouts:
        print(f"\nEpisode {episode + 1} of {self._episodes}")
        rollouts = self._referee.play_episode(rollouts, episode)
        self.rewards.append(f"{rollouts.episodes[-1].reward:+g}")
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
