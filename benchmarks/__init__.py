"""Speed as ratios within one run: `python -m benchmarks`. docs/results.md gives the method and the figures."""

from mage_pipeline.process import take_over

take_over()  # It turns telemetry off, which must happen before the other libraries load.
