"""Around a run: its folders and digests, resuming, MLflow and Prefect's server."""
