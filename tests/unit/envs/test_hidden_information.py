"""Two deals that a player cannot tell apart must give it the same prompts."""

from collections import defaultdict

import pytest
from support import NEGOTIATION, case, make_setup, play, puppet_player

from mage_pipeline.core.types import Matchup
from mage_pipeline.envs.seeds import episode_seed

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


@pytest.mark.parametrize("name", [case(name) for name in CASES])
def test_the_secret_changes_no_prompt(name):
    opponent, seat, reply, deal = CASES[name]
    setup = make_setup(
        env={"name": name},
        population={"train": [{"name": opponent}], "heldout": []},
        trial={"memory": "both", "redeal": False},
        rollout={"style": "reasoning", "max_reply_tokens": 40},
    )

    def say(prompt):
        move = "Liar" if "| Liar" in prompt else reply
        return f"<action>{move}</action><note>Hm.</note>"

    matchups = [Matchup(n, n, "train", opponent, seat, 2 * n, 0) for n in range(60)]
    played = play(setup, puppet_player(setup, say), matchups, 2)
    prompts, secrets = defaultdict(set), defaultdict(set)
    for matchup in matchups:
        known, secret = deal(setup.game.start(episode_seed(matchup.world_seed, 0), opponent))
        own = [episode for episode in played.episodes if episode.trial == matchup.trial]
        # The moves and the result are public. Of a random opponent, only the first episode is compared.
        count = 1 if name == NEGOTIATION else 2
        view = (known, *((tuple(episode.actions), episode.reward) for episode in own[:count]))
        seen = [
            step
            for step in played.steps
            if step.trial == matchup.trial and (step.episode < count or step.phase == "reflect")
        ]
        assert "reflect" in {step.phase for step in seen}
        prompts[view].add(tuple(step.prompt for step in seen))
        secrets[view].add(secret)
    assert max(map(len, secrets.values())) > 1
    assert set(map(len, prompts.values())) == {1}
