"""Kuhn poker: three cards and one round of betting."""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import permutations
from typing import ClassVar, Self

from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.config.validation import Probability
from mage_pipeline.envs.adapters.openspiel import Cfr, SpielEnvironment
from mage_pipeline.envs.base import MixedOpponent, Move, Opponent

CARDS = ("Jack", "Queen", "King")
PASS, BET = 0, 1
_PAST = {"check": "checked", "bet": "bet", "fold": "folded", "call": "called"}
_PerCard = tuple[Probability, Probability, Probability]


def _name(action: int, before: Sequence[int]) -> str:
    return (("fold", "call") if BET in before else ("check", "bet"))[action]


class Probabilistic(MixedOpponent):
    """How often it bets when not facing a bet, and calls when it is, with the Jack, Queen and King."""

    bet: _PerCard = (0.5, 0.5, 0.5)
    call: _PerCard = (0.5, 0.5, 0.5)

    def odds(self, game: "KuhnPoker", last: Sequence[Move]) -> Mapping[str, float]:
        chance = (self.call if BET in game.betting() else self.bet)[game.card(game.state.current_player())]
        return {game.action_name(BET): chance, game.action_name(PASS): 1 - chance}


class KuhnPoker(SpielEnvironment):
    class Options(Section):
        reveal_cards: bool = False
        """Show the opponent's card after every hand, not only at a showdown."""

    spiel_name = "kuhn_poker"
    max_turns = 6
    forfeit_reward = -1.0
    reward_scale = 5.0
    reward_range = (-2, 2)
    title = "Poker with three cards."
    rules = (
        "The game is Kuhn poker. The deck is a Jack, a Queen and a King, from low to high. Each player puts one chip "
        "in the pot and gets one hidden card. In turn, a player may check or bet one more chip, and a player facing a "
        "bet may fold or call. A fold gives the pot to the other player. After two checks or a call, both cards are "
        "shown and the higher one takes the pot."
    )
    action_opener = "I"
    note_opener = "Note: they"

    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        "probabilistic": Probabilistic,
        "conservative": Probabilistic(bet=(0, 0, 1), call=(0, 0, 1)),
        "aggressive": Probabilistic(bet=(1, 1, 1), call=(0, 1, 1)),
        "intermediate": Probabilistic(bet=(0, 1, 1), call=(0, 0, 1)),
        "maniac": Probabilistic(bet=(1, 1, 1), call=(1, 1, 1)),
        "caller": Probabilistic(bet=(0, 0, 0), call=(1, 1, 1)),
        "folder": Probabilistic(bet=(0, 0, 0), call=(0, 0, 0)),
        "cfr": Cfr,
        "cfr_greedy": Cfr(greedy=True),
    }
    train_pool = (
        OpponentConfig(name="conservative", weight=0.3),
        OpponentConfig(name="aggressive", weight=0.3),
        OpponentConfig(name="intermediate", weight=0.4),
    )
    heldout_pool = tuple(OpponentConfig(name=name) for name in ("cfr", "maniac", "caller", "folder"))

    def every_start(self) -> Sequence[Self]:
        starts = []
        for first, second in permutations(range(len(CARDS)), 2):
            starts.append(copy(self))
            starts[-1].state = self.state.get_game().new_initial_state().child(first).child(second)
        return starts

    def card(self, seat: int) -> int:
        return int(self.state.history()[seat])

    def betting(self) -> list[int]:
        return list(self.state.history()[2:])

    def action_name(self, action: int) -> str:
        return _name(action, self.betting())

    def observe(self, seat: int) -> str:
        told = (f"{'I' if move.seat == seat else 'They'} {_PAST[move.action]}." for move in self._moves())
        return " ".join([f"I have the {CARDS[self.card(seat)]}.", *told])

    def recap(self, seat: int) -> str:
        shown = f" They had the {card}." if (card := self._card_seen(seat)) else ""
        chips = self.score(seat)
        return f"{self.observe(seat)}{shown} I {'won' if chips > 0 else 'lost'} {abs(chips):.0f}."

    def fact(self, seat: int) -> str:
        did = " and ".join(_PAST[move.action] for move in self._moves() if move.seat != seat)
        return f"{did} with the {card}." if (card := self._card_seen(seat)) else f"{did}."

    def _moves(self) -> list[Move]:
        betting = self.betting()
        return [Move(turn % 2, _name(action, betting[:turn])) for turn, action in enumerate(betting)]

    def _card_seen(self, seat: int) -> str | None:
        showdown = self._moves()[-1].action != "fold"
        return CARDS[self.card(1 - seat)] if showdown or self.options.reveal_cards else None
