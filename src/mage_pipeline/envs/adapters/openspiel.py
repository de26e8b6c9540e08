"""OpenSpiel's games: what they all share, their solvers as opponents, and any of them put into words."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from random import Random
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

import pyspiel
from pydantic import Field, PositiveFloat

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs.base import Environment, MixedOpponent, Move, Opponent, Searching, verdict
from mage_pipeline.errors import InputError

SEARCHES_KEPT = 4096
load_game = cache(pyspiel.load_game_as_turn_based)


class SpielEnvironment(Environment):
    """OpenSpiel keeps the state and the rules. A subclass puts them into words."""

    spiel_name: ClassVar[str]
    payoff_scale: ClassVar[float] = 1.0

    @abstractmethod
    def action_name(self, action: int) -> str:
        """The words for one of OpenSpiel's actions, in the current state."""

    def reset(self, seed: int) -> None:
        self.state: Any = load_game(self.spiel_name).new_initial_state()
        self._chance = Random(seed)
        self._draw_chance()

    def to_move(self) -> int | None:
        return None if self.state.is_terminal() else int(self.state.current_player())

    def legal_actions(self) -> Sequence[str]:
        return [self.action_name(action) for action in self.state.legal_actions()]

    def step(self, action: str) -> None:
        self.state.apply_action(self.state.legal_actions()[self.legal_actions().index(action)])
        self._draw_chance()

    def score(self, seat: int) -> float:
        return self.payoff_scale * float(self.state.returns()[seat])

    def _draw_chance(self) -> None:
        while self.state.is_chance_node():
            outcomes, weights = zip(*self.state.chance_outcomes(), strict=True)
            self.state.apply_action(self._chance.choices(outcomes, weights)[0])


class Search(NamedTuple):
    """All that decides the outcome of one tree search."""

    spiel_name: str
    history: tuple[int, ...]
    simulations: int
    uct: float
    seeds: tuple[int, int]


class Mcts(Searching):
    """Tree search on the true state, so only for games that hide nothing."""

    simulations: int = Field(100, gt=0, le=1_000_000)
    uct: PositiveFloat = 1.4

    def act(self, game: SpielEnvironment, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        return game.action_name(best_action(self.search(game, rng)))

    def search(self, game: SpielEnvironment, rng: Random) -> Search:
        seeds = rng.getrandbits(31), rng.getrandbits(31)
        return Search(game.spiel_name, tuple(game.state.history()), self.simulations, self.uct, seeds)


@lru_cache(maxsize=SEARCHES_KEPT)  # The trials of a group share their opponent's draws, and often the position.
def best_action(search: Search) -> int:
    game = load_game(search.spiel_name)
    state = game.new_initial_state()
    for action in search.history:
        state.apply_action(action)
    bot = pyspiel.MCTSBot(
        game=game,
        evaluator=pyspiel.RandomRolloutEvaluator(n_rollouts=1, seed=search.seeds[0]),
        uct_c=search.uct,
        max_simulations=max(2, search.simulations),  # The first simulation only visits the root.
        max_memory_mb=1000,
        solve=True,
        seed=search.seeds[1],
        verbose=False,
    )
    return int(bot.step(state))


class Cfr(MixedOpponent):
    """Samples the near-equilibrium that counterfactual regret minimisation finds, or plays its likeliest action."""

    iterations: int = Field(1000, gt=0, le=1_000_000)
    greedy: bool = False

    def odds(self, game: SpielEnvironment, last: Sequence[Move]) -> Mapping[str, float]:
        policy = solve(game.spiel_name, self.iterations)[game.state.information_state_string()]
        odds = {game.action_name(action): chance for action, chance in policy}
        return {max(odds, key=odds.__getitem__): 1.0} if self.greedy else odds


class SampledCfr(MixedOpponent):
    """Monte Carlo CFR, for games that are too large to walk whole a thousand times."""

    iterations: int = Field(50_000, gt=0, le=10_000_000)

    def odds(self, game: SpielEnvironment, last: Sequence[Move]) -> Mapping[str, float]:
        policy = _solve_by_sampling(game.spiel_name, self.iterations).average_policy().action_probabilities(game.state)
        return {game.action_name(action): policy[action] for action in sorted(policy)}


@cache
def _solve_by_sampling(spiel_name: str, iterations: int) -> Any:
    solver = pyspiel.ExternalSamplingMCCFRSolver(load_game(spiel_name), seed=0)
    for _ in range(iterations):
        solver.run_iteration()
    return solver  # Its average policy only points into it.


@cache
def solve(spiel_name: str, iterations: int) -> dict[str, list[tuple[int, float]]]:
    solver = pyspiel.CFRSolver(load_game(spiel_name))
    for _ in range(iterations):
        solver.evaluate_and_update_policy()
    return dict(solver.tabular_average_policy().policy_table())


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
