"""A real vLLM server on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import torch

KEY = "a-key-for-tests"
DTYPE = "bfloat16" if torch.cuda.is_available() else "float32"
# The CPU build crashes when it splits the prompt of a seeded request, so a step must hold every prompt whole.
OPTIONS = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 28, "max_num_batched_tokens": 1 << 15}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class VllmServer:
    def __init__(self, model, log):
        self.model, self.log, self.port = model, Path(log), free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def start(self, logprobs_mode="processed_logprobs"):
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", str(self.model)]
        command += ["--host", "127.0.0.1", "--port", str(self.port), "--dtype", DTYPE, "--enable-lora"]
        command += ["--logprobs-mode", logprobs_mode, "--enforce-eager", "--gpu-memory-utilization", "0.2"]
        command += [f"--{name}={OPTIONS[name]}" for name in ("kv_cache_memory_bytes", "max_num_batched_tokens")]
        environment = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "VLLM_API_KEY": KEY}
        with self.log.open("a") as log:
            self.process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        return self

    def wait(self):
        for _ in range(1200):
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            with suppress(httpx.TransportError):
                if httpx.get(self.url.replace("/v1", "/health")).is_success:
                    return self
            time.sleep(0.5)
        raise TimeoutError(self.log.read_text()[-3000:])

    def get(self, path):
        return httpx.get(f"http://127.0.0.1:{self.port}/{path}", headers={"Authorization": f"Bearer {KEY}"})

    def kill(self):
        for process in [*self.process.children(recursive=True), self.process]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
