"""The Prefect flows. Run one with `python -m flows.NAME --params FILE --out DIR`."""

from mage_pipeline.process import take_over

take_over()  # It turns telemetry off, which must happen before Prefect is imported.
