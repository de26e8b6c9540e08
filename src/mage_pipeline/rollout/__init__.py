"""Playing trials: the loop of episodes and reflections, the players, and what they remember."""
