import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.errors import InputError
from mage_pipeline.models.source import pin_model


class GatedHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("X-Error-Message", "Accept the licence first.")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_gated_models_message_reaches_the_user(monkeypatch, in_tmp_path):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(in_tmp_path))
        with pytest.raises(InputError, match=r"is gated\. .*hf auth login.*Accept the licence first"):
            pin_model(ModelConfig(name="some/model"))
        hub.shutdown()
