"""An edit that can change a result changes a digest, and no other edit does."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, make_experiment

from mage_pipeline.config.sources import trace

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
        return experiment.digests["env.name"], experiment.new_game(0).score(0)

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
    assert {"tasks/training_run.py", "report/metrics.py", "learner/loss.py", "flows/trials.py"} <= train
    assert {"tasks/evaluation_run.py", "report/metrics.py", "evaluation/solver.py"} <= evaluate
    assert not {"report/plot.py", "cli.py", "agent.py", "envs/sokoban.py", "tasks/evaluation_run.py"} & train


DIGESTS = """
import json, sys
from pathlib import Path
from mage_pipeline.rollout.experiment import load_experiment
from mage_pipeline.runtime.fingerprint import fingerprint

def digests():
    experiment = load_experiment("params.yaml")
    return {stage: fingerprint(experiment, stage).digests for stage in ("train", "evaluate", "report")}

for pattern, addition in json.loads(sys.argv[1]):
    before = digests()
    for file in Path("src/mage_pipeline").glob(pattern):
        file.write_text(file.read_text() + addition)
    print(json.dumps([stage for stage, after in digests().items() if after != before[stage]]))
"""


def test_an_edit_to_the_package_reaches_the_stages_that_use_it():
    for folder in ("src", "flows"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    write({"params.yaml": "model: {name: tiny-llama}"})
    edits = {
        ("**/*.py", '\n\n# A comment.\n"""A docstring."""\n'): [],
        ("tasks/training_run.py", "X = 1\n"): ["train"],
        ("tasks/evaluation_run.py", "X = 1\n"): ["evaluate"],
        ("report/metrics.py", "X = 1\n"): ["train", "evaluate", "report"],
        ("envs/rps.py", "X = 1\n"): ["train", "evaluate"],
        ("envs/sokoban.py", "X = 1\n"): [],
        ("report/page.css", "b {}\n"): ["report"],
    }
    printed = subprocess.check_output(
        [sys.executable, "-c", DIGESTS, json.dumps([*edits])], env=os.environ | {"PYTHONPATH": "src"}, text=True
    )
    assert list(map(json.loads, printed.splitlines())) == list(edits.values())
