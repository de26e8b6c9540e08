from prefect import State, flow

from mage_pipeline.params import Overrides
from mage_pipeline.tasks.launch import launch
from mage_pipeline.tasks.league_run import open_league


@flow
def league(params: str = "params.yaml", out: str = "outputs", overrides: Overrides = None) -> State[None]:
    """Play the pairings that the ledger lacks, rate the entrants, and crown a champion."""
    with open_league(params, out, overrides) as run:
        for pairings in run.rounds():
            run.play(pairings)
        return run.publish(run.night.conclude())


def main() -> None:
    launch(league, is_stage=False)


if __name__ == "__main__":
    main()
