"""The Prefect flows. Run one with `python -m flows.NAME --params FILE --out DIR`."""

import mage_pipeline.flows  # noqa: F401  # It sets up the process, which must happen before Prefect is imported.
