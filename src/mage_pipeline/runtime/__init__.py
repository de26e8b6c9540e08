"""Where a run happens: its folders and digests, MLflow, Prefect's server, and Ray."""
