"""A project made by the built wheel, in a venv that cannot see the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from project import Project, iterations_run
from support import ROOT, TINY_PRESET

from mage_pipeline.storage.files import read_json

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def install_wheel(folder):
    """The venv borrows the other packages. A plain path does not bring their .pth files, so nor the checkout."""
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-index", "--ignore-installed"]
    subprocess.run([folder / "venv/bin/python", "-m", "pip", "install", *options, *folder.glob("*.whl")], check=True)
    return folder / "venv"


@pytest.mark.slow
def test_the_wheel_makes_a_project_that_runs_with_no_git_identity(tmp_path, prefect_url):
    venv, project = install_wheel(tmp_path), Project(tmp_path / "my démo", prefect_url)
    project.env = {name: value for name, value in project.env.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    project.env |= {"PATH": f"{venv}/bin:{project.env['PATH']}", "GIT_CONFIG_GLOBAL": os.devnull}
    subprocess.run(["mage-pipeline", "init", project.folder, "--preset", "tiny-rps"], env=project.env, check=True)
    assert (project.folder / "params.yaml").read_text().endswith(TINY_PRESET.read_text())

    # As Windows saves it, and a person types it. DVC reads this file too.
    (project.folder / "params.yaml").write_bytes(
        b"\xef\xbb\xbfx-few: &few {Trials: '4'}\r\nModel:\r\n  name: Tiny-Llama\r\ncredit:\r\nevaluate: *few\r\n"
        b'trial: {redeal: yes, memory: History, episodes: 1}\r\ntrain: {iterations: "2", learning_rate: 1e-6}\r\n'
    )
    output = project.run("dvc", "repro")
    assert iterations_run(output) == [1, 2]
    assert "make " not in output
    assert "learning_rate: 1e-06\n" in (project.folder / "outputs/train/params.yaml").read_text()
    assert read_json(project.folder / "outputs/evaluation/summary.json")["results"][-1]["trials"] == 4
    assert (project.folder / "outputs/report/report.html").exists()

    load = (
        "from prefect.flows import load_flow_from_entrypoint as load; print(load('flows/league.py:league').fn.__code__)"
    )
    assert str(venv) in project.run("python", "-c", load)


def stand_in(name, script):
    Path(".venv/bin", name).write_text(f"#!/bin/sh\n{script}\n")
    Path(".venv/bin", name).chmod(0o755)


def checkout(refused, has_gpu=False):
    """The files that make reads, on Linux, with a pip that notes its arguments and fails on those that match."""
    Path("old/.venv/bin").mkdir(parents=True)
    os.chdir("old")
    for name in ("Makefile", "pyproject.toml", "requirements.txt", "requirements-gpu.txt"):
        shutil.copy(ROOT / name, name)
    stand_in("python", f'echo "$@" >> pip.log\ncase "$*" in {refused}) exit 1;; esac')
    stand_in("nvidia-smi", "true" if has_gpu else "false")
    stand_in("uname", "echo Linux")


def make(*targets):
    Path("pip.log").write_text("")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    environment["PATH"] = f"{Path.cwd()}/.venv/bin:{environment['PATH']}"
    subprocess.run(["make", "PYTHON=true", "TORCH_INDEX=elsewhere", *targets], env=environment, capture_output=True)
    return Path("pip.log").read_text()


@pytest.mark.parametrize(("refused", "has_gpu", "tries"), [("none", False, 1), ("*+cpu", False, 2), ("none", True, 0)])
def test_a_run_installs_no_tools_and_seeks_a_torch_without_cuda_first_in_pips_own_sources(refused, has_gpu, tries):
    checkout(refused, has_gpu)
    *torch, package = (line for line in make("run").splitlines() if " install " in line)
    assert [(line.endswith("+cpu"), "elsewhere" in line) for line in torch] == [(True, False), (True, True)][:tries]
    assert package == "-m pip install --constraint requirements.txt --editable ."
    assert make("install") == "-m pip install --requirement requirements.txt\n"


def test_one_games_extra_is_installed_alone():
    checkout(refused="none")
    make("install")
    assert make("install-axelrod") == "-m pip install --constraint requirements.txt --editable .[axelrod]\n"


def test_a_failed_gpu_install_or_a_moved_venv_is_mended_by_the_next_install():
    checkout(refused="*gpu*")
    assert make("install-gpu") == "-m pip install --constraint requirements-gpu.txt --editable .[vllm]\n"
    assert ("install --requirement requirements.txt" in make("install"), make("install")) == (True, "")
    os.chdir(Path.cwd().rename("../new").resolve())
    assert ("--force-reinstall" in make("install"), make("install")) == (True, "")
