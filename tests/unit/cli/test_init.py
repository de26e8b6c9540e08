import socket
from pathlib import Path

import pytest
from support import ROOT, command

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_a_project_has_its_own_repository_unless_one_around_it_will_track_it():
    assert "dvc repro" in command("init", "outer")
    command("init", "outer/inner")
    command("init", "outer/outputs/ignored")
    assert sorted(str(folder.parent) for folder in Path().rglob(".git")) == ["outer", "outer/outputs/ignored"]
    assert Path("outer/params.yaml").read_text() == (ROOT / "params.yaml").read_text()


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
