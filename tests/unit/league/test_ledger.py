from pathlib import Path

import pytest
from support import make_setup

from mage_pipeline.league.ledger import Ledger
from mage_pipeline.storage.files import write_json

pytestmark = pytest.mark.usefixtures("in_tmp_path")


GAME = "from mage_pipeline.envs.games.rps import *\nclass Game(RockPaperScissors): pass\nclass Rps(Game): pass"


def test_each_game_has_a_ledger_of_its_own():
    def ledger(name):
        (found := Ledger(make_setup(env={"name": name}))).open_inbox()
        return found.game

    for file in ("a.py", "b.py"):
        Path(file).write_text(GAME)
    names = ["openspiel:kuhn_poker", "kuhn_poker", "a.py:Game", "b.py:Game", "a.py:Rps", "rps", "leduc_poker"]
    ledgers = ["openspiel_kuhn_poker", "kuhn_poker", "game", "b_py_game", "a_py_rps", "rps", "leduc_poker"]
    assert [*map(ledger, names)] == [*map(ledger, names)] == ledgers
    assert [ledger("./a.py:Game"), ledger("OpenSpiel:Leduc_Poker")] == ["game", "leduc_poker"]


@pytest.mark.parametrize("owner", ["kuhn_poker", "openspiel:kuhn_poker"])
def test_a_ledger_that_names_no_game_stays_with_that_of_its_entrants(owner):
    games = {name: make_setup(env={"name": name}) for name in ("kuhn_poker", "openspiel:kuhn_poker")}
    write_json(Path("league/kuhn_poker/entrants/0/state.json"), {"manner": games[owner].spec.to_record()})
    assert [name for name, game in games.items() if Ledger(game).game == "kuhn_poker"] == [owner]
