import json
import socket
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from support import ROOT, command

from mage_pipeline.config.params import MODELINE, read_yaml

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_a_project_has_its_own_repository_unless_one_around_it_will_track_it():
    assert "dvc repro" in command("init", "outer")
    command("init", "outer/inner")
    command("init", "outer/outputs/ignored")
    assert sorted(str(folder.parent) for folder in Path().rglob(".git")) == ["outer", "outer/outputs/ignored"]
    assert Path("outer/params.yaml").read_text() == MODELINE + (ROOT / "params.yaml").read_text()


def test_the_schema_takes_every_preset_and_finds_mistakes():
    command("init", ".")
    assert Path("params.schema.json").read_text() == command("schema")
    editor = Draft202012Validator(schema := json.loads(command("schema")))
    for params in [*map(read_yaml, [ROOT / "params.yaml", *ROOT.glob("presets/*")]), {"x-few": 1, "credit": None}]:
        editor.validate(params)
    for wrong in (
        {"trian": {}},
        {"train": {"epochs": 0}},
        {"games": {"rps": {"wieght": 1}}},
        {"trial": {"memory": "all"}},
    ):
        assert not editor.is_valid(wrong)
    assert schema["$defs"]["TrialConfig"]["properties"]["episodes"]["description"].startswith("Games in a row")


def test_a_refusal_writes_nothing():
    Path("params.yaml").write_text("mine")
    assert "already has params.yaml" in command("init", ".", status=2)
    assert "Did you mean 'tiny-rps'?" in command("init", "demo", "--preset", "tiny-rsp", status=2)
    assert "cannot write to" in command("init", "params.yaml", status=2)
    assert {file.name: file.read_text() for file in Path().iterdir()} == {"params.yaml": "mine"}


def test_a_taken_port_or_a_wrong_folder_gets_a_message():
    assert "no prefect.yaml here" in command("serve", status=2)
    Path("prefect.yaml").touch()
    Path("params.yaml").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in command("serve", "--port", taken.getsockname()[1], status=2)
