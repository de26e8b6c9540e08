"""One Prefect task for each step of the method. Only `flows` calls them."""

from mage_pipeline.process import take_over

take_over()  # Prefect's and Ray's workers import the tasks, and pass no other entry point.
