"""Playing trials: episodes, reflections and the memory between them."""
