"""The cached Prefect tasks and the runs that they belong to: the only use of Prefect, and private to `flows`."""

from mage_pipeline.process import take_over

take_over()  # Prefect's and Ray's workers import the tasks, and pass no other entry point.
