"""`mtp-jax serve`: the OpenAI-compatible server, with its flags spelled as vLLM spells them."""

from typing import Annotated, Any

import typer

from mtp_jax import LLM
from mtp_jax.cli.flags import json_object, with_engine_flags
from mtp_jax.errors import require_choice

# These change how vLLM works and not what it answers, or they ask for what is always on here.
_IDLE_SWITCHES = {
    *("async-scheduling", "disable-custom-all-reduce", "disable-log-requests", "disable-log-stats"),
    *("enable-auto-tool-choice", "enable-chunked-prefill", "enable-expert-parallel"),
    *("enable-prompt-tokens-details", "enforce-eager", "language-model-only", "trust-remote-code"),
}
_IDLE_CHOICES = {
    "generation-config": ("auto",),
    "kv-cache-dtype": ("auto",),
    "mamba-cache-mode": ("align", "all", "none"),
    "reasoning-parser": ("qwen3", "deepseek_r1"),
    "tokenizer-mode": ("auto", "hf"),
    "tool-call-parser": ("hermes", "qwen", "qwen25", "qwen3_coder", "qwen3_xml"),
}


@with_engine_flags
def serve(
    engine: dict[str, Any],
    named: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="What requests call it; repeatable. Default: MODEL.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar="VLLM_API_KEY", help="Require this bearer token; repeatable."),
    ] = None,
    default_chat_template_kwargs: Annotated[
        str, typer.Option(metavar="JSON", help="Unless a request gives its own.")
    ] = "{}",
    max_queued_samples: Annotated[
        int, typer.Option(min=0, help="That may wait for a slot; more get a 429.")
    ] = 1024,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, help="Seconds in which requests may finish after SIGTERM.")
    ] = 300,
    disable_uvicorn_access_log: Annotated[
        bool, typer.Option("--disable-uvicorn-access-log", help="Log no line for each request.")
    ] = False,
) -> None:
    """Serve OpenAI's completions and chat over HTTP. A pasted vLLM command line should start."""
    from mtp_serve import jobs, server  # FastAPI takes long to import.

    if named is not None and engine.setdefault("model", named) != named:
        raise ValueError(f"the model is named twice: {named} and {engine['model']}")
    if "" in (api_key or ()):
        raise ValueError("--api-key is empty")
    names = served_model_name or [engine.get("model", "demo")]
    template_defaults = json_object("default_chat_template_kwargs", default_chat_template_kwargs)
    settings = server.Settings(
        api_key or (), max_queued_samples, shutdown_timeout, not disable_uvicorn_access_log
    )
    with server.bind(host, port) as listener:
        reader = jobs.Reader(LLM(**engine), names, template_defaults or {})
        raise typer.Exit(server.serve(reader, settings, listener))


def from_vllm(arguments: list[str]) -> list[str]:
    """Its command line in the form that ours takes.

    vLLM reads underscores as hyphens, and several values after one flag.
    """
    kept, rest = [], arguments[::-1]
    while rest:
        argument = rest.pop()
        flag, equals, value = argument.partition("=")
        name = flag.removeprefix("--").replace("_", "-")
        if not flag.startswith("--"):
            kept.append(argument)
        elif name in _IDLE_CHOICES:
            require_choice(flag, value if equals or not rest else rest.pop(), _IDLE_CHOICES[name])
        elif name.removeprefix("no-") not in _IDLE_SWITCHES:
            kept.append(f"--{name}{equals}{value}")
            if name in ("served-model-name", "api-key") and rest and not equals:
                kept.append(rest.pop())
                while rest and not rest[-1].startswith("-"):
                    kept += [f"--{name}", rest.pop()]
    return kept
