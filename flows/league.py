from itertools import islice

from prefect import State, flow
from prefect.states import Completed

from mage_pipeline.config.params import Overrides
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.league.night import Night
from mage_pipeline.log import say
from mage_pipeline.pipeline.launch import launch
from mage_pipeline.pipeline.workers import Workers, open_workers
from mage_pipeline.pipeline.workspace import Workspace
from mage_pipeline.tasks.league import open_nights, play_match, publish_table, rate_entrants
from mage_pipeline.tasks.run import name_flow_run


def play_missing(night: Night, game: str, workers: Workers) -> int:
    """Play the pairings that the game's ledger lacks, and return their number."""
    missing, played = night.missing(), 0
    while pairings := list(islice(missing, len(workers.engines))):
        calls = [
            {"source": workers.source, "game": game, "engine": engine, "pairing": pairing}
            for engine, pairing in zip(workers.engines, pairings, strict=False)
        ]
        for pairing, broken in zip(pairings, workers.map(play_match, calls), strict=True):
            night.broken = broken | night.broken
            if not broken:
                played += 1
                say(f"Played {pairing.first.name} against {pairing.second.name}.")
    return played


@flow
def league(params: str = "params.yaml", out: str = "outputs", overrides: Overrides = None) -> State[None]:
    """In each game, play the pairings that its ledger lacks, rate the entrants, and crown a champion."""
    experiment, workspace, tables, outcomes = load_experiment(params, out, overrides), Workspace(out), [], []
    name_flow_run(experiment.settings, "league")
    with open_nights(experiment, workspace) as nights, open_workers(experiment) as workers:
        for game, night in nights.items():
            played = play_missing(night, game, workers)
            tables.append(rate_entrants(night))
            outcomes.append(publish_table(night, workspace, tables, played))
    regressed, broken = any(table["regression"] for table in tables), any(night.broken for night in nights.values())
    return Completed(
        name="Regression" if regressed else "Incomplete" if broken else "Completed", message=" ".join(outcomes)
    )


def main() -> None:
    launch(league, is_stage=False)


if __name__ == "__main__":
    main()
