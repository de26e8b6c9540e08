"""A person in a seat."""

from collections.abc import Sequence
from random import Random

from mage_pipeline.errors import InputError, printable
from mage_pipeline.evaluation.agents import find_player
from mage_pipeline.experiment import Experiment
from mage_pipeline.rollout.duel import Duel, Side, from_the_other_seat
from mage_pipeline.rollout.players import Decision, Turn
from mage_pipeline.seeds import derive, world_seed
from mage_pipeline.tables import Matchup


class Person:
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


def play_by_hand(experiment: Experiment, against: str | None, seat: int, seed: int | None) -> None:
    """One trial. With nobody named, the opponent is drawn from the training pool, and named only at the end."""
    settings, pool = experiment.settings, experiment.pool("train")
    if seat >= experiment.game.seats:
        raise InputError(f"--seat: this game has no seat {seat}. Seats count from 0.")
    seed = Random().getrandbits(32) if seed is None else seed
    name = against or Random(seed).choices(pool, [each.weight for each in pool])[0].name
    matchups = [Matchup(0, 0, "train", name, seat, world_seed(seed, evaluation=True), derive(seed))]
    other = Side(find_player(experiment, name, "--against"), settings.trial, from_the_other_seat(matchups))
    duel, rewards = Duel(experiment, Side(Person(), settings.trial, matchups), other), []
    _show(experiment.game.rules)
    try:
        for number in range(settings.evaluation_episodes):
            for step in other.reflect()[-1:] if number else ():
                reasoned = settings.rollout.style == "reasoning" and not step.turn
                thought = step.reply if reasoned or not step.answer else step.answer
                _show(f"Your opponent reflects: {thought}")
            print(f"\nEpisode {number + 1} of {settings.evaluation_episodes}")
            [episode] = duel.play()[0]
            rewards.append(f"{episode.reward:+g}")
            _show(episode.recap)
    except (EOFError, KeyboardInterrupt):
        print()
    _show(f"\nYour rewards: {' '.join(rewards) or 'none'}. You played {name}, with seed {seed}.")


def _show(text: str) -> None:
    print(printable(text))
