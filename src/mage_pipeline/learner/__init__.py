"""The loss and the update."""
