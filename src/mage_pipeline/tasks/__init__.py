"""The cached Prefect tasks and the runs that they belong to: the only use of Prefect, and private to `flows`."""
