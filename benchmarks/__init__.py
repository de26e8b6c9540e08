"""Speed as ratios within one run: `python -m benchmarks`. docs/results.md gives the method and the figures."""

import mage_pipeline  # noqa: F401  It turns telemetry off, which must happen before the other libraries load.
