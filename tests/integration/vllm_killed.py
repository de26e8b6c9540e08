"""Run by test_engines.py: vLLM's core is a process of its own, as on a GPU, and is killed while it decodes."""

import json
import sys
import time

from mage_pipeline.config import Settings
from mage_pipeline.engines import Request, Sampling
from mage_pipeline.engines.futures import wait
from mage_pipeline.engines.vllm_engine import VllmEngine
from mage_pipeline.models.source import pin_model
from mage_pipeline.storage.checkpoint import Weights

if __name__ == "__main__":
    settings, requests = Settings.model_validate_json(sys.argv[1]), [Request((5, 6, 7), 0, 400)]
    engine = VllmEngine(settings, source := pin_model(settings.model))
    engine.load(Weights(source), 1024)
    [undisturbed], [asked] = engine.generate(requests, Sampling()), engine.submit(requests, Sampling())
    time.sleep(0.05)
    engine.llm.llm_engine.engine_core.resources.engine_manager.processes[0].kill()
    print(json.dumps([undisturbed.tokens, wait(asked).tokens]))
    engine.close()
