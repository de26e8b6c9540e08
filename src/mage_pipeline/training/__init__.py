"""The core on checkpoints: a run's warm-up, its iterations and their metrics, without Prefect."""
