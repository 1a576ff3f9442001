"""The HTTP server behind `mtp-jax serve`. Its routes are public, and none of its Python is.

It uses only the names that `mtp_jax` exports. In turn, `mtp_jax` uses only `run` below and the
module `offline`. A request passes through the modules in this order:

    middleware  checks the API key, and the size and pace of the body
    app         routes it, to a thread of `lanes`
    bodies      parses the body, within `limits`
    schema      validates it
    tools       turn its tools, of whatever type, into plain functions
    jobs        turns the body into prompts and sampling parameters
    worker      runs them in the engine's thread
    routes      turn the outputs into the API's objects, and other APIs' bodies into a chat
    sending     sends the answer, whole or as a stream
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mtp_jax import LLM


def run(
    load_model: Callable[[], LLM],
    *,
    is_seeded: bool,
    host: str,
    port: int,
    model_names: Sequence[str],
    template_defaults: Mapping[str, Any],
    effort_map: Mapping[str, str],
    api_keys: Sequence[str],
    origins: Sequence[str],
    weights_folder: Path | None,
    queue_limit: int,
    shutdown_timeout: float,
    access_log: bool,
) -> int:
    """Bind the port, load the model, and serve until SIGTERM or SIGINT. Return the exit code."""
    from mtp_serve import jobs, server  # FastAPI is slow to import, and `offline` does without it.

    settings = server.Settings(
        api_keys, queue_limit, shutdown_timeout, access_log, origins, weights_folder
    )
    with server.bind(host, port) as listener:  # First, so that a port in use is reported at once.
        reader = jobs.RequestReader(
            load_model(), model_names, template_defaults, is_seeded, effort_map
        )
        return server.serve(reader, settings, listener)
