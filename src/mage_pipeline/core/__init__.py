"""The method, in reading order: types, matchups, rollout, players, memory, credit, losses, learner, imitation and
iteration. It reads no file, and knows nothing of Prefect or of the extensions.
"""
