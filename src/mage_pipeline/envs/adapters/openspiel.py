"""The part that all OpenSpiel games share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from random import Random
from typing import Any, ClassVar, NamedTuple

import pyspiel
from pydantic import Field, PositiveFloat

from mage_pipeline.envs.base import Environment, MixedOpponent, Move, Opponent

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


class Mcts(Opponent):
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
