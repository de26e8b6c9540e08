from itertools import islice

from prefect import State, flow
from prefect.states import Completed

from mage_pipeline.config.params import Overrides
from mage_pipeline.log import say
from mage_pipeline.rollout.experiment import load_experiment
from mage_pipeline.runtime.launch import launch
from mage_pipeline.runtime.workers import open_workers
from mage_pipeline.runtime.workspace import Workspace
from mage_pipeline.tasks.league import open_night, play_match, publish_table, rate_entrants


@flow
def league(params: str = "params.yaml", out: str = "outputs", overrides: Overrides = None) -> State[None]:
    """Play the pairings that the ledger lacks, rate the entrants, and crown a champion."""
    experiment, workspace, played = load_experiment(params, out, overrides), Workspace(out), 0
    with open_night(experiment, workspace) as night, open_workers(experiment) as workers:
        missing = night.missing()
        while pairings := list(islice(missing, len(workers.engines))):
            calls = [
                {"source": workers.source, "engine": engine, "pairing": pairing}
                for engine, pairing in zip(workers.engines, pairings, strict=False)
            ]
            for pairing, broken in zip(pairings, workers.map(play_match, calls), strict=True):
                night.broken = broken | night.broken
                if not broken:
                    played += 1
                    say(f"Played {pairing.first.name} against {pairing.second.name}.")
        table = rate_entrants(night)
        outcome = publish_table(night, workspace, table, played)
    name = "Regression" if table["regression"] else "Incomplete" if night.broken else "Completed"
    return Completed(name=name, message=outcome)


def main() -> None:
    launch(league, is_stage=False)


if __name__ == "__main__":
    main()
