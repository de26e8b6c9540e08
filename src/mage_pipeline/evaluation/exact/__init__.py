"""Exact answers for small games: what the best play earns, and how far an agent is from equilibrium."""
