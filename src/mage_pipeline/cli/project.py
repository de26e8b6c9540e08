"""Commands that set up, check, serve and export a project."""

import json
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from mage_pipeline.cli.options import PARAMS, AsJson
from mage_pipeline.config.installation import SHIPPED
from mage_pipeline.config.params import MODELINE, SCHEMA_FILE, params_schema, to_yaml
from mage_pipeline.errors import InputError, exit_on_error, suggest
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.models.source import check_model_name
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import read_text, write_text

_COPIED = (
    ".dvc/config",
    ".dvc/.gitignore",
    ".dvcignore",
    ".gitignore",
    "dvc.yaml",
    "prefect.yaml",
    "flows/__init__.py",
)
_ENTRY_POINT = '''"""The flow lives in the installed package, so an upgrade reaches this project."""

from mage_pipeline.flows.{name} import {imported}

__all__ = ["{name}"]

if __name__ == "__main__":
    main()
'''


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if need be.")],
    preset: Annotated[str | None, typer.Option(help="For its params.yaml, such as tiny-rps.")] = None,
) -> None:
    """Make a project that is ready for `dvc repro`."""
    with exit_on_error():
        _create_project(folder, preset)
    print(f"Ready. With this package's environment active:\n  cd {shlex.quote(str(folder))}\n  dvc repro")


def check(file: Annotated[Path, typer.Argument(help="The params file.")] = PARAMS, as_json: AsJson = False) -> None:
    """Validate a params file, and print its settings with every default filled in."""
    with exit_on_error(), redirect_stdout(sys.stderr):  # What a plug-in prints must not spoil the output.
        experiment = load_experiment(file)
        settings = experiment.settings
        check_model_name(settings.model.name)
        for setup in experiment.games:
            try:
                setup.game.environment(setup.game.options).digest_data()
            except InputError as error:  # The file may be meant for another machine.
                print(f"Warning: {error}")
    resolved = settings.model_dump(mode="json")
    print(json.dumps(resolved, indent=2) if as_json else to_yaml(resolved).rstrip())


def schema() -> None:
    """Print the JSON Schema of params.yaml, with which editors complete and check it."""
    print(json.dumps(params_schema(), indent=2))


def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="Of the server, on loopback. 0 takes a free one.")] = 4200,
    api: Annotated[str | None, typer.Option(help="The API URL of a running Prefect server to use instead.")] = None,
) -> None:
    """Start a Prefect server and a worker, and register the deployments of prefect.yaml."""
    with exit_on_error():
        from mage_pipeline.tasks import serving

        serving.serve(port, api)


def export(
    checkpoint: Annotated[Path, typer.Argument(help="Such as outputs/train/checkpoint.")],
    to: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model, and not an adapter.")] = False,
) -> None:
    """Write an adapter, or a merged model, that plain transformers or vLLM loads."""
    with exit_on_error():
        from mage_pipeline.models.export import export_checkpoint

        export_checkpoint(Checkpoint(checkpoint), to, merge)
    print(to)


def _create_project(folder: Path, preset: str | None) -> None:
    """Write the files of a new project, or refuse if any of them is there already."""
    files = {name: read_text(SHIPPED / name) for name in _COPIED} | {
        "params.yaml": MODELINE + read_text(_params_file(preset))
    }
    files[SCHEMA_FILE] = json.dumps(params_schema(), indent=2) + "\n"
    for name in ("train", "evaluate", "league"):
        files[f"flows/{name}.py"] = _ENTRY_POINT.format(name=name, imported=", ".join(sorted([name, "main"])))
    if not shutil.which("git"):
        raise InputError("DVC needs git, which is not installed.")
    try:
        if taken := [name for name in files if (folder / name).exists()]:
            raise InputError(f"{folder} already has {', '.join(taken)}. Name another folder.")
        for name, text in files.items():
            write_text(folder / name, text)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}.") from None
    # Status 1: a repository around the folder will track it.
    if subprocess.run(["git", "check-ignore", "dvc.yaml"], cwd=folder, capture_output=True).returncode != 1:
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)


def _params_file(preset: str | None) -> Path:
    if preset is None:
        return SHIPPED / "params.yaml"
    presets = {file.stem: file for file in sorted(SHIPPED.glob("presets/*.yaml"))}
    if found := presets.get(preset.lower().removesuffix(".yaml")):
        return found
    raise InputError(f"--preset: none is called '{preset}'. {suggest(preset, presets)}")
