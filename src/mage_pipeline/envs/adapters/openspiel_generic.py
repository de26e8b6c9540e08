"""Any two-player OpenSpiel game, in OpenSpiel's own words."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from random import Random
from statistics import fmean
from typing import Any

import pyspiel

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs.adapters.openspiel import Cfr, Mcts, SampledCfr, SpielEnvironment, load_game
from mage_pipeline.envs.base import MixedOpponent, Move, Opponent, verdict
from mage_pipeline.errors import InputError

_CFR_BY_ENDINGS = {1_000: Cfr(), 2_000_000: SampledCfr()}
_RULES = {
    "leduc_poker": (
        "The deck has two cards each of three ranks: cards 0 and 1 are lowest, 2 and 3 are next, and 4 and 5 are "
        "highest. Each player pays one chip and gets a hidden card. After a round of betting a public card is dealt, "
        "and a second round follows. A raise is 2 chips in the first round and 4 in the second, at most twice a round. "
        "A pair with the public card wins, and otherwise the higher rank. In the record, 0 is a fold, 1 a call and "
        "2 a raise."
    ),
    "connect_four": (
        "Players take turns to drop a piece into a column, counted from 0. An action is your mark and the column. "
        "Four of your pieces in a row, column or diagonal win."
    ),
    "liars_dice": (
        "Each player rolls hidden dice, and your record opens with yours. A bid q-f claims that at least q of all dice "
        "show the face f, and the highest face counts as any. Bid higher than the last bid, or call Liar: you win if "
        "that bid was false, and lose if it was true."
    ),
}


class Extreme(MixedOpponent):
    """Always the first legal action, or the last: a habit to find and exploit."""

    last: bool = False

    def odds(self, game: SpielEnvironment, last: Sequence[Move]) -> Mapping[str, float]:
        return {game.legal_actions()[-1 if self.last else 0]: 1.0}


class AnySpiel(SpielEnvironment):
    """An OpenSpiel game that shows a seat only what OpenSpiel says that the seat knows."""

    note_opener = "Note:"

    def legal_actions(self) -> Sequence[str]:
        names = {action: " ".join(self.state.action_to_string(action).split()) for action in self.state.legal_actions()}
        counts = Counter(names.values())
        return [name if name and counts[name] == 1 else f"{name} #{action}".strip() for action, name in names.items()]

    def action_name(self, action: int) -> str:
        return self.legal_actions()[int(self.state.legal_actions().index(action))]

    def observe(self, seat: int) -> str:
        kind = self.state.get_game().get_type()
        if _hides_nothing(kind):  # Its information state would be a bare list of action numbers.
            seen = str(self.state)
        elif kind.provides_information_state_string:
            seen = self.state.information_state_string(seat)
        else:
            seen = self.state.observation_string(seat)
        if re.search(r"\bdark_hex\b", self.spiel_name) and "reveal-numturns" not in self.spiel_name:
            # OpenSpiel adds a line that counts all moves, the opponent's hidden attempts among them.
            seen = re.sub(r"(?m)^\d+\n", "", seen)
        return f"I am player {seat}.\n{seen.rstrip()}"

    def succeeded(self, seat: int) -> bool | None:
        """Players who share one score succeed together, by reaching the best."""
        game = self.state.get_game()
        shared = game.get_type().utility == pyspiel.GameType.Utility.IDENTICAL
        return bool(self.score(seat) >= game.max_utility()) if shared else super().succeeded(seat)

    def recap(self, seat: int) -> str:
        return f"{self.observe(seat)}\n{self._verdict(seat)}My score was {self.score(seat):g}."

    def fact(self, seat: int) -> str:
        return self._verdict(seat).strip() or f"I scored {self.score(seat):g}."

    def _verdict(self, seat: int) -> str:
        """Who won. It is empty in a general-sum game, which has no winner and may keep the other's score secret."""
        opposed = _is_opposed(self.state.get_game().get_type())
        return f"{verdict(self.score(seat) - self.score(1 - seat))} " if opposed else ""


def is_spiel_game(name: str) -> bool:
    return name in pyspiel.registered_names()


def spiel_names() -> list[str]:
    """The names of OpenSpiel's games for two that need no parameters."""
    return sorted(
        kind.short_name
        for kind in pyspiel.registered_games()
        if kind.default_loadable and kind.min_num_players <= 2 <= kind.max_num_players
    )


@cache
def spiel_environment(name: str) -> type[AnySpiel]:
    """Make the class of an OpenSpiel game. `name` may carry parameters, as in `liars_dice(dice_sides=4)`."""
    short = name.partition("(")[0]
    [listed] = (kind for kind in pyspiel.registered_games() if kind.short_name == short)
    if not listed.min_num_players <= 2 <= listed.max_num_players:
        least, most = listed.min_num_players, listed.max_num_players
        count = f"{least} to {most}" if least < most else least
        raise InputError(f"OpenSpiel's {short} is for {count}, and only its games for 2 players can be used.")
    if not listed.default_loadable and short == name:
        raise InputError(f"{short} needs parameters, in brackets: {', '.join(listed.parameter_specification)}.")
    try:
        game = load_game(name)
    except (pyspiel.SpielError, IndexError, ValueError) as error:
        raise InputError(f"OpenSpiel cannot load {name}: {str(error).splitlines()[0]}") from None
    kind = game.get_type()
    if game.num_players() != 2:
        raise InputError(f"{name} has {game.num_players()} players, not 2. Try {short}(players=2).")
    if kind.chance_mode == kind.ChanceMode.SAMPLED_STOCHASTIC:
        raise InputError(f"{name} draws its chance inside OpenSpiel, so a seed could not replay it.")
    if not (_hides_nothing(kind) or kind.provides_information_state_string or kind.provides_observation_string):
        raise InputError(f"{name} cannot say in words what one player knows.")
    title = f"{pyspiel.load_game(name).get_type().long_name}."
    solvers = _sound_solvers(game)
    heldout = [kind for kind in ("mcts_1000", "cfr") if kind in solvers]
    train = {"random": 1, "first": 1, "last": 1} | ({"mcts_100": 3} if "mcts" in solvers else {})
    members = {
        "spiel_name": name,
        "title": title,
        "rules": f"The game is {title} {_RULES.get(short, '')}".strip(),
        "max_turns": game.max_game_length(),
        "forfeit_reward": game.min_utility(),
        "has_success": kind.utility != kind.Utility.GENERAL_SUM,
        "opponents": {"first": Extreme(), "last": Extreme(last=True), **solvers},
        "train_pool": [OpponentConfig(name=player, weight=weight) for player, weight in train.items()],
        "heldout_pool": [OpponentConfig(name=player) for player in heldout],
    }
    return type(re.sub(r"\W+", "_", name).strip("_"), (AnySpiel,), members)


def _hides_nothing(kind: Any) -> bool:
    return bool(kind.information == kind.Information.PERFECT_INFORMATION)


def _is_opposed(kind: Any) -> bool:
    return kind.utility in (kind.Utility.ZERO_SUM, kind.Utility.CONSTANT_SUM)


def _sound_solvers(game: Any) -> dict[str, type[Opponent] | Opponent]:
    """Tree search reads the true state. CFR reads only what its player knows, but must visit the whole game."""
    kind = game.get_type()
    if _hides_nothing(kind) and kind.reward_model == kind.RewardModel.TERMINAL:
        return {"mcts": Mcts, "mcts_100": Mcts(simulations=100), "mcts_1000": Mcts(simulations=1000)}
    endings = _estimate_endings(game) if _is_opposed(kind) and kind.provides_information_state_string else float("inf")
    return next(({"cfr": solver} for most, solver in _CFR_BY_ENDINGS.items() if endings <= most), {})


def _estimate_endings(game: Any, probes: int = 300) -> float:
    """Knuth's estimate: the mean, over random plays, of the product of the choices on the way."""
    rng, products = Random(0), []
    for _ in range(probes):
        state, product = game.new_initial_state(), 1.0
        while not state.is_terminal() and product < 1e12:
            product *= len(actions := state.legal_actions())
            state.apply_action(rng.choice(actions))
        products.append(product)
    return fmean(products)
