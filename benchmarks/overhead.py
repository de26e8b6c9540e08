"""The share of the default run's training time that goes to anything but the method.

The method's own functions are timed, and all the rest counts as overhead: importing and starting Prefect and MLflow,
their calls, pandera, digests, and reading and writing tables and checkpoints.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

from mage_pipeline.config.params import read_params, to_yaml
from mage_pipeline.config.sections import ModelConfig

OVERHEAD, ITERATION_START = "overhead", "sample the population"
LOADING = "load a checkpoint"
"""This is overhead. It has an account of its own since players do it in the middle of an episode."""
TIMED = {
    "load the model": "mage_pipeline.models.loading._load_model",
    "warm up": "mage_pipeline.training.trainer._report_losses",
    ITERATION_START: "mage_pipeline.training.state.training_matchups",
    "play": "mage_pipeline.core.rollout.Scheduler.play_out",
    "reflect": "mage_pipeline.core.players.ModelPlayer.write_notes",
    "assign credit": "mage_pipeline.core.credit.Credit.assign",
    "update": "mage_pipeline.core.learner.Learner.update",
    LOADING: "mage_pipeline.models.policy.Policy.load",
}
"""For each account of the `Stopwatch`, the function that is charged to it, named where its caller looks it up."""
USERS_OWN = ("PREFECT_API_URL", "MLFLOW_TRACKING_URI", "MAGE_WORK_DIR")


def measure(model: ModelConfig, params: Path = Path(__file__).parent.parent / "params.yaml") -> dict[str, Any]:
    """Train in a new process, so that imports and the start of the servers are counted."""
    with TemporaryDirectory() as folder:
        settings = read_params(params).changed(model={"name": model.name}, league={"folder": f"{folder}/league"})
        Path(folder, "params.yaml").write_text(to_yaml(settings.model_dump(mode="json")))
        command = [sys.executable, "-m", __name__, "--params", f"{folder}/params.yaml", "--out", f"{folder}/outputs"]
        environment = {name: value for name, value in os.environ.items() if name not in USERS_OWN}
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    figures: dict[str, Any] = json.loads(output.splitlines()[-1])
    return figures


class Stopwatch:
    """Charges each moment to one account: that of the innermost timed call, or else overhead."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._account, self._since = OVERHEAD, perf_counter()
        self._iteration_starts: list[dict[str, float]] = []

    def timed(self, account: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            outer = self._switch_to(account)
            if account == ITERATION_START:
                self._iteration_starts.append(dict(self.seconds))
            try:
                return function(*arguments, **options)
            finally:
                self._switch_to(outer)

        return call

    @contextmanager
    def timing_the_method(self) -> Iterator[None]:
        with ExitStack() as patches:
            for account, name in TIMED.items():
                patches.enter_context(patch(name, self.timed(account, resolve_name(name))))
            yield

    def figures(self) -> dict[str, Any]:
        """The share of overhead in all the time so far, and between the starts of the first and the last iteration."""
        self._switch_to(OVERHEAD)
        total, iterating = sum(self.seconds.values()), None
        if len(self._iteration_starts) > 1:
            first, *_, last = self._iteration_starts
            iterating = (_overhead(last) - _overhead(first)) / (sum(last.values()) - sum(first.values()))
        method = {account: spent for account, spent in self.seconds.items() if account not in (OVERHEAD, LOADING)}
        return {
            "overhead_share": _overhead(self.seconds) / total,
            "overhead_share_iterating": iterating,
            "overhead_share_detail": {"seconds": total, "method": method},
        }

    def _switch_to(self, account: str) -> str:
        """Settle the running account and start another. Returns the one that was running."""
        now, running = perf_counter(), self._account
        self.seconds[running] += now - self._since
        self._account, self._since = account, now
        return running


def _overhead(seconds: dict[str, float]) -> float:
    return seconds[OVERHEAD] + seconds.get(LOADING, 0)


def _train_and_time() -> None:
    """Run the training flow as its command does, and print the figures as the last line."""
    stopwatch = Stopwatch()
    from flows.train import main
    from mage_pipeline.pipeline.launch import _load_libraries

    def load_libraries(workspace: Any, staged: bool) -> None:
        # Patching imports torch, so it must wait until the command would: while Prefect's server starts.
        stopwatch.timed("import torch", import_module)("mage_pipeline.training.trainer")
        patches.enter_context(stopwatch.timing_the_method())
        _load_libraries(workspace, staged)

    with ExitStack() as patches, patch("mage_pipeline.pipeline.launch._load_libraries", load_libraries):
        try:
            main()
        finally:  # A command ends by raising SystemExit.
            print(json.dumps(stopwatch.figures()))


if __name__ == "__main__":
    _train_and_time()
