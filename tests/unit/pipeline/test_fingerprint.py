"""An edit that can change a result changes a digest, and no other edit does."""

import sys
from pathlib import Path

import pytest
from support import ROOT, make_experiment

from mage_pipeline.config.installation import PACKAGE
from mage_pipeline.config.sources import trace
from mage_pipeline.pipeline.fingerprint import fingerprint

pytestmark = pytest.mark.usefixtures("in_tmp_path")

GAME = """
from mage_pipeline.envs.games.rps import RockPaperScissors
{imports}
class Game(RockPaperScissors):
    def score(self, seat):
        return prize()
"""


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("mygames", "prizes", "helper")]:
        del sys.modules[name]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("name", "files", "edited"),
    [
        ("game.py:Game", {"game.py": GAME.format(imports="from prizes import prize")}, "prizes.py"),
        ("games/one.py:Game", {"games/one.py": GAME.format(imports="from prizes import *")}, "games/prizes.py"),
        (
            "game.py:Game",
            {
                "game.py": GAME.format(imports="from helper import prize"),
                "helper.py": "def prize():\n    import prizes.deep\n    return prizes.deep.prize()",
            },
            "prizes/deep.py",
        ),
        (
            "mygames:Game",
            {
                "mygames/__init__.py": "from .inner.game import Game",
                "mygames/inner/game.py": GAME.format(imports="from ..prizes import prize"),
            },
            "mygames/prizes.py",
        ),
    ],
)
def test_a_module_that_a_game_imports_is_part_of_it(name, files, edited):
    def load(text):
        write(files | {edited: text})
        experiment = make_experiment(env={"name": name})
        return experiment.digests["env.name"], experiment.setup().game.start(0).score(0)

    first, second = load("def prize(): return 1"), load("def prize(): return 2")
    assert (first[0] != second[0], first[1], second[1]) == (True, 1, 2)
    assert load('"""Prizes."""\n\n\ndef prize():  # Two.\n    """Doc."""\n    return (2)\n') == second


def test_a_docstring_that_a_game_reads_is_part_of_it():
    def digest(rules):
        write({"game.py": f'"""{rules}"""' + GAME.format(imports="") + "    rules = __doc__\n"})
        return make_experiment(env={"name": "game.py:Game"}).digests["env.name"]

    assert digest("Throw once.") != digest("Throw twice.")


def test_a_comment_in_a_prompt_changes_no_digest():
    def digest(prompt):
        write({"play.j2": prompt})
        return make_experiment(prompts={"play": "play.j2"}).digests["prompts.play"]

    assert digest("{{ title }} I play") == digest("{# Mine. #}\n{{title}} I{# Short. #} play")
    assert len({digest("{{ title }} I play"), digest("{{ title }}  I play"), digest("{{ rules }} I play")}) == 3


def test_each_flow_depends_on_what_it_imports_and_on_no_more():
    def names(flow):
        files = trace([ROOT / "flows" / f"{flow}.py"], lambda top, _: top == "mage_pipeline").files
        return {file.relative_to(ROOT).as_posix().removeprefix("src/mage_pipeline/") for file in files}

    train, evaluate = names("train"), names("evaluate")
    assert {"pipeline/training_run.py", "training/metrics.py", "core/losses.py", "tasks/batch.py"} <= train
    assert {"pipeline/evaluation_run.py", "report/metrics.py", "evaluation/solver.py"} <= evaluate
    unused = {"report/plot.py", "cli/play.py", "agent.py", "envs/games/sokoban.py", "pipeline/evaluation_run.py"}
    assert all((PACKAGE / name).exists() and name not in train for name in unused)


READS = {
    "a file, in a helper's import": ({"helper.py": "PRIZE = open('prize.txt').read()"}, "float(helper.PRIZE)"),
    "a line that no test play reaches": ({"helper.py": "open('prize.txt').read()"}, "1"),
    "one file of many": (
        {f"levels/{n}.txt": "0" for n in range(99)},
        "float(open(f'levels/{random.randrange(90)}.txt').read())",
    ),
    "the environment": ({}, "float(os.environ['PRIZE'])"),
}


def probed(stage="train"):
    return fingerprint(make_experiment(env={"name": "game.py:Game"}), stage).digests


@pytest.mark.parametrize("source", READS)
def test_what_a_game_reads_is_part_of_it(source, monkeypatch):
    def digests(prize):
        write({"prize.txt": prize, "levels/98.txt": prize})
        monkeypatch.setenv("PRIZE", prize)
        return probed()

    files, prize = READS[source]
    write(
        {"helper.py": "", "game.py": GAME.format(imports=f"import os, random, helper\nprize = lambda: {prize}")} | files
    )
    assert digests("1") != digests("2")


def test_a_tools_description_is_part_of_a_game():
    def digests(words):
        method = f'    @tool\n    def peek(self):\n        """{words}"""\n'
        write({"game.py": GAME.format(imports="from mage_pipeline.envs import tool\nprize = int") + method})
        return probed("evaluate")

    assert digests("Look.") != digests("Look closely.")


@pytest.mark.parametrize(
    "prize",
    [
        "hash('a set of texts')",
        "random.random()",
        "random.SystemRandom().random()",
        "print(1, file=open('log', 'a')) or 1",
    ],
)
def test_a_game_that_varies_by_chance_or_writes_files_keeps_its_digest(prize):
    write({"game.py": GAME.format(imports=f"import random\nprize = lambda: {prize}")})
    first = probed()
    write({"notes.txt": "No game reads this."})
    assert probed() == first
