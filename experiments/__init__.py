"""Methods and ablations over several seeds. `dvc repro experiments/dvc.yaml` runs them."""

from mage_pipeline.process import take_over

take_over()  # It turns telemetry off, which must happen before the other libraries load.
