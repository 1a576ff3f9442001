"""`mtp-jax serve`: the OpenAI-compatible server, with its flags spelled as vLLM spells them."""

import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from mtp_jax import LLM
from mtp_jax.cli.flags import json_object, with_engine_flags
from mtp_jax.errors import InputError


@with_engine_flags
def serve(
    engine: dict[str, Any],
    named: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")
    ] = 8000,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(help="The model's name in requests; repeatable. Default: MODEL."),
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar="VLLM_API_KEY", help="Require this bearer token; repeatable."),
    ] = None,
    default_chat_template_kwargs: Annotated[
        str,
        typer.Option(
            metavar="JSON", help="Variables for the chat template. A request may override them."
        ),
    ] = "{}",
    reasoning_effort_map: Annotated[
        str, typer.Option(metavar="JSON", help='Replaces efforts, as in {"high": "medium"}.')
    ] = "{}",
    allowed_origins: Annotated[
        str, typer.Option(metavar="JSON", help="A list of the origins whose web pages may call.")
    ] = "[]",
    enable_return_routed_experts: Annotated[
        bool, typer.Option("--enable-return-routed-experts", help="Return each token's experts.")
    ] = False,
    weights_folder: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            resolve_path=True,
            help="Let clients pause the server, and load weights from below this folder.",
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Derive the seed of each request that has none from this.")
    ] = None,
    max_queued_samples: Annotated[
        int, typer.Option(min=0, help="The most samples that may wait for a slot; more get a 429.")
    ] = 1024,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, help="Seconds in which requests may finish after SIGTERM.")
    ] = 300,
    disable_uvicorn_access_log: Annotated[
        bool, typer.Option("--disable-uvicorn-access-log", help="Log no line for each request.")
    ] = False,
) -> None:
    """Serve OpenAI's completions and chat API. Most `vllm serve` command lines work unchanged."""
    if named is not None and engine.setdefault("model", named) != named:
        raise InputError(f"the model is named twice: {named} and {engine['model']}")
    if "" in (api_key or ()):
        raise InputError("--api-key is empty")
    if weights_folder and not api_key:
        raise InputError("--weights-folder needs --api-key, as its routes affect every client")
    template_defaults = json_object("default_chat_template_kwargs", default_chat_template_kwargs)
    effort_map = json_object("reasoning_effort_map", reasoning_effort_map) or {}
    if not all(isinstance(effort, str) for effort in effort_map.values()):
        raise InputError("--reasoning-effort-map must map each effort to the name of another")
    origins = _origins(allowed_origins)
    import mtp_serve  # Imported here, so that `--help` works without the server.

    code = mtp_serve.run(
        partial(
            LLM, **engine, seed=seed, enable_return_routed_experts=enable_return_routed_experts
        ),
        is_seeded=seed is not None,
        host=host,
        port=port,
        model_names=served_model_name or [engine.get("model", "demo")],
        template_defaults=template_defaults or {},
        effort_map=effort_map,
        api_keys=api_key or (),
        origins=origins,
        weights_folder=weights_folder,
        queue_limit=max_queued_samples,
        shutdown_timeout=shutdown_timeout,
        access_log=not disable_uvicorn_access_log,
    )
    raise typer.Exit(code)


def _origins(text: str) -> list[str]:
    """An origin with a path, even of one slash, would silently match no page."""
    with suppress(ValueError, TypeError, RecursionError):
        listed = json.loads(text)
        if isinstance(listed, list) and all(re.fullmatch(r"\*|[^/]+://[^/]+", x) for x in listed):
            return listed
    raise InputError(
        f'--allowed-origins must be a JSON list such as ["http://localhost:3000"], not {text:.60}'
    )
