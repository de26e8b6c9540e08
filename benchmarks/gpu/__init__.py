"""One command that proves a machine: `python -m benchmarks.gpu`. docs/scale.md says what its rows mean."""
