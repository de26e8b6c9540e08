"""Settings for a whole process. Commands and flows make them, and a program that only imports `Agent` is left alone."""

import atexit
import gc
import io
import os
import sys

_TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}
LOOPBACK = ("127.0.0.1", "localhost", "::1")

is_ours = False
"""Whether a command or flow runs this process, so that the libraries' global settings may be changed."""


def take_over() -> None:
    """Turn telemetry off, and keep loopback away from proxies. Libraries read these variables on import."""
    global is_ours
    is_ours = True
    # The libraries make a million objects that live to the end. Searching them for garbage would add seconds.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII locale could print neither a ± nor a user's names.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    for name, value in _TELEMETRY_OFF.items():
        os.environ.setdefault(name, value)
    # A proxy cannot reach the servers on this machine's loopback.
    if uses_proxy() and (bypassed := os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")) != "*":
        hosts = dict.fromkeys([*filter(None, bypassed.split(",")), *LOOPBACK])
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts)))


def uses_proxy() -> bool:
    return any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ)
