"""The program with which Kubernetes probes the vLLM sidecar, which it cannot reach itself on the pod's loopback.

Usage: sidecar_probe ready|alive URL. It exits with 1 if the check fails.
"""

import os
import sys

from rowsift_services.runtime.endpoints import ANSWER_SECONDS, ApiServer, RequestFailure


def probe(check: str, url: str) -> None:
    """Raise `RequestFailure` unless vLLM has loaded its model, and for "alive" also writes a token."""
    server = ApiServer(url, os.environ.get("VLLM_API_KEY"), "vLLM's address")
    # The probe's own time limit ends a wait long before this one.
    models = server.request("models", None, ANSWER_SECONDS).json()["data"]
    if check == "alive":
        # vLLM's /health stays green while its engine hangs.
        server.request("completions", {"model": models[0]["id"], "prompt": "Hello", "max_tokens": 1}, ANSWER_SECONDS)


if __name__ == "__main__":
    try:
        probe(*sys.argv[1:])
    except RequestFailure as failure:
        sys.exit(f"vLLM {failure}.")
