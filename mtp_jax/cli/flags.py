"""The engine's options as flags, which every subcommand takes; and `--json`."""

import inspect
import json
import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

_FLAGS: dict[str, tuple[type, str]] = {
    "model": (str, "A folder or a hub id. Default: the demo."),
    "dtype": (str, "bfloat16 (default) or float32."),
    "num_speculative_tokens": (int, "Drafts per step, 0 to 8. Default: 2, or 0 with no MTP head."),
    "speculative_config": (dict, "The same as vLLM spells it."),
    "max_num_seqs": (int, "Samples that run at once."),
    "max_num_batched_tokens": (int, "Prompt tokens per step."),
    "max_model_len": (int, "Prompt and output together, in tokens."),
    "gpu_memory_utilization": (float, "The share of each GPU's memory to fill."),
    "tensor_parallel_size": (int, "Devices that share the model: 1 (default), 2, 4 or 8."),
    "num_gpu_blocks_override": (int, "Pages of 64 tokens in the KV pool."),
    "logprobs_mode": (str, "raw_logprobs (default) or processed_logprobs."),
    "kernels": (str, "auto (default), xla or pallas."),
    "load_format": (str, "dummy makes random weights from the config alone."),
    "hf_overrides": (dict, "Changes to config.json."),
}


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command, whose first argument receives those given, named as in `LLM`."""

    @wraps(command)
    def run(**flags: Any) -> None:
        given = {name: value for name in _FLAGS if (value := flags.pop(name)) is not None}
        command({name: _parsed(name, value) for name, value in given.items()}, **flags)

    _, *own = inspect.signature(command).parameters.values()
    parameters = [*own, *(_parameter(name, *about) for name, about in _FLAGS.items())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str, kind: type, purpose: str) -> inspect.Parameter:
    option = typer.Option(
        help=purpose, metavar="JSON" if kind is dict else None, rich_help_panel="Engine"
    )
    annotation: Any = Annotated[(str if kind is dict else kind) | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _parsed(name: str, value: Any) -> Any:
    try:
        return json.loads(value) if _FLAGS[name][0] is dict else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--{name.replace('_', '-')} is not valid JSON: {error}") from None


def _writable(file: Path | None) -> Path | None:
    if file and not os.access(file.parent, os.W_OK):
        raise ValueError(f"--json: {file.parent} is not a folder that can be written to")
    return file


JsonFile = Annotated[
    Path | None,
    typer.Option(
        "--json",
        dir_okay=False,
        writable=True,
        callback=_writable,
        help="Write the figures here too.",
    ),
]


def write_json(file: Path | None, report: dict[str, Any]) -> None:
    if file:
        file.write_text(json.dumps(report, indent=2) + "\n")
