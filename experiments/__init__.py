"""Methods and ablations over several seeds. `dvc repro experiments/dvc.yaml` runs them."""

import mage_pipeline  # noqa: F401  It turns telemetry off before the other libraries load.
