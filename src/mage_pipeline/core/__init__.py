"""The method, in reading order: iteration, types, matchups, rollout, match, players, memory, credit, losses, learner,
schedule and imitation. It reads no file, and knows nothing of Prefect or of the extensions.
"""
