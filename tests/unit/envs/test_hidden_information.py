"""Two deals that a player cannot tell apart must give it the same prompts, and its opponents no way to cheat."""

from collections import defaultdict
from random import Random

import pytest
from support import NEGOTIATION, make_experiment, needs_extra, puppet_player

from mage_pipeline.envs.registry import opponent_kinds
from mage_pipeline.evaluation.intervals import mean_of
from mage_pipeline.rollout.players import ScriptedPlayer
from mage_pipeline.rollout.trials import play_trials
from mage_pipeline.rollout.memory import Trials
from mage_pipeline.envs.seeds import episode_seed
from mage_pipeline.storage.tables import Matchup

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def cards(game):
    return game.state.history()[:2]


# Each game is played so that nothing is shown down. `deal` gives what the agent may know, and the secret.
CASES = {
    "kuhn_poker": ("folder", 0, "bet", cards),
    "leduc_poker": ("first", 0, "Raise", cards),
    "liars_dice": ("first", 0, "1-1", cards),
    "minesweeper": ("mines_3", 0, "nothing", lambda game: (game.observe(0), frozenset(game.mines))),
    "GuessTheNumber-v0": ("tasks", 0, "nonsense", lambda game: (None, game.env.game_number)),
    "KuhnPoker-v0": (
        "random",
        1,
        "nonsense",
        lambda game: tuple(game.env.state.game_state["player_cards"].values())[::-1],
    ),
    NEGOTIATION: ("random", 1, "leave", lambda game: game.limits[::-1]),
}


@pytest.mark.parametrize("name", CASES, ids=lambda name: name.rpartition(":")[2])
def test_the_secret_changes_no_prompt(name):
    needs_extra(name)
    opponent, seat, reply, deal = CASES[name]
    experiment = make_experiment(
        env={"name": name},
        population={"train": [{"name": opponent}], "heldout": []},
        trial={"memory": "both", "redeal": False},
        rollout={"style": "reasoning", "max_reply_tokens": 40},
    )

    def say(prompt):
        move = "Liar" if "| Liar" in prompt else reply
        return f"<action>{move}</action><note>Hm.</note>"

    matchups = [Matchup(n, n, "train", opponent, seat, 2 * n, 0) for n in range(150)]
    episodes, steps = play_trials(experiment, puppet_player(experiment, say), Trials(matchups), 2)
    prompts, secrets = defaultdict(set), defaultdict(set)
    for matchup in matchups:
        known, secret = deal(experiment.new_game(episode_seed(matchup.world_seed, 0), opponent))
        own = [each for each in episodes if each.trial == matchup.trial]
        # The moves and the result are public. Of a random opponent, only the first episode is compared.
        count = 1 if name == NEGOTIATION else 2
        view = (known, *((tuple(each.actions), each.reward) for each in own[:count]))
        seen = [
            step for step in steps if step.trial == matchup.trial and (step.episode < count or step.phase == "reflect")
        ]
        assert "reflect" in {step.phase for step in seen}
        prompts[view].add(tuple(step.prompt for step in seen))
        secrets[view].add(secret)
    assert max(map(len, secrets.values())) > 1
    assert {len(each) for each in prompts.values()} == {1}


@pytest.mark.parametrize("name", ["kuhn_poker", "leduc_poker", "liars_dice(dice_sides=3)"])
def test_no_opponent_reads_the_other_players_card(name):
    experiment = make_experiment(env={"name": name})
    kinds = {*opponent_kinds(experiment.game)} - {"chat", "switching"}
    assert "cfr" in kinds
    assert not any("mcts" in kind for kind in kinds)
    for kind in kinds:
        moves = defaultdict(set)
        for seed in range(60):
            game = experiment.new_game(seed)
            moves[cards(game)[0]].add(tuple(experiment.player(kind, "").act(game, Random(n), []) for n in range(20)))
        assert {len(each) for each in moves.values()} == {1}


@pytest.mark.parametrize(
    ("name", "solver"), [("leduc_poker", "cfr"), ("liars_dice", "cfr"), ("connect_four", "mcts_100")]
)
def test_a_sound_solver_beats_random_play(name, solver):
    experiment = make_experiment(env={"name": name}, population={"train": [{"name": "random"}], "heldout": []})
    matchups = [Matchup(n, n, "train", "random", n % 2, n, n + 1000) for n in range(20 if "mcts" in solver else 400)]
    episodes, _ = play_trials(experiment, ScriptedPlayer(experiment.player(solver, "")), Trials(matchups), 1)
    assert mean_of([each.reward for each in episodes]).interval().low > 0.2
