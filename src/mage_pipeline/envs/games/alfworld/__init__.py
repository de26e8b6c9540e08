"""ALFWorld: household chores in text, on the real engine."""
