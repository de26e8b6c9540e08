"""The Prefect flows. Run one with `python -m flows.NAME --params FILE --out DIR`."""

import mage_pipeline  # noqa: F401  It turns telemetry off, which must happen before Prefect is imported.
