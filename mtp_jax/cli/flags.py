"""The engine's options as flags, which every subcommand takes; and `--json`."""

import inspect
import json
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NewType

import typer

from mtp_jax.errors import InputError, require_int

Command = Callable[..., None]
_Size = NewType("_Size", int)
_Import = NewType("_Import", str)
_Drafts = NewType("_Drafts", str)
_AS_TEXT: dict[Any, str] = {dict: "JSON", _Size: "SIZE", _Import: "MODULE:NAME", _Drafts: "K"}
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_FLAGS: dict[str, tuple[Any, str]] = {
    "model": (str, "A folder or a hub id. Default: the demo."),
    "dtype": (str, "bfloat16 (default) or float32."),
    "num_speculative_tokens": (_Drafts, "0 to 8, or auto. Default: auto, or 0 with no head."),
    "speculative_config": (dict, "The same as vLLM spells it; its method may be ngram."),
    "max_num_seqs": (int, "Samples that run at once."),
    "max_num_batched_tokens": (_Size, "Prompt tokens per step."),
    "max_model_len": (_Size, "Prompt and output together, in tokens."),
    "gpu_memory_utilization": (float, "The share of each GPU's memory to fill."),
    "tensor_parallel_size": (int, "Devices that share the model: 1 (default), 2, 4 or 8."),
    "num_gpu_blocks_override": (int, "Pages of 64 tokens in the KV pool."),
    "enable_prefix_caching": (bool, "Reuse the blocks that prompts share. Default: on."),
    "prefix_cache_memory_bytes": (_Size, "The prefix cache's budget for recurrent snapshots."),
    "logprobs_mode": (str, "raw_logprobs (default) or processed_logprobs."),
    "kernels": (str, "auto (default), xla or pallas."),
    "load_format": (str, "dummy makes random weights from the config alone."),
    "hf_overrides": (dict, "Changes to config.json."),
    "drafter": (_Import, "A Drafter of yours, or a class or function that makes one."),
}


def with_flags(
    command: Command,
    argument: str,
    flags: Mapping[str, Any],
    parsed: Callable[[str, Any], Any] = lambda _, value: value,
) -> Command:
    """Add flags, given as annotations, to a command whose `argument` gets those that were set."""

    @wraps(command)
    def run(**values: Any) -> None:
        given = {name: parsed(name, x) for name in flags if (x := values.pop(name)) is not None}
        command(**values, **{argument: given})

    parameters = [x for x in inspect.signature(command).parameters.values() if x.name != argument]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in flags.items()
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def with_engine_flags(command: Command, as_text: Collection[str] = ()) -> Command:
    """Its argument `engine` gets the options that were given, named as in `LLM`.

    Those that are wanted `as_text` stay as they were typed.
    """

    def parsed(name: str, value: Any) -> Any:
        return value if name in as_text else _parsed(name, value)

    flags = {name: _annotation(name, *about) for name, about in _FLAGS.items()}
    return with_flags(command, "engine", flags, parsed)


def _annotation(name: str, kind: Any, purpose: str) -> Any:
    flag = _flag(name)
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if kind is bool else flag,
        *["-tp"] * (name == "tensor_parallel_size"),
        help=purpose,
        metavar=_AS_TEXT.get(kind),
        rich_help_panel="Engine",
    )
    return Annotated[(str if kind in _AS_TEXT else kind) | None, option]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parsed(name: str, value: Any) -> Any:
    kind = _FLAGS[name][0]
    if kind is _Size:
        return _size(name, value)
    if kind is _Drafts:
        return int(value) if re.fullmatch(r"\s*[-+]?\d{1,9}\s*", value) else value
    if kind is _Import:
        return imported(name, value)
    return json_object(name, value) if kind is dict else value


def imported(name: str, text: str) -> Any:
    sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(text.replace(".py:", ":"))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{_flag(name)} cannot import {text!r:.80}: {error}") from None
    return found() if callable(found) else found


def number_list(flag: str, text: str, low: int, high: int) -> list[int]:
    parts = (int(part) if part.isdecimal() else part for part in text.replace(",", " ").split())
    return sorted({require_int(f"each of {flag}", part, low, high) for part in list(parts) or [""]})


def _size(name: str, text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    unit = _UNITS.get(text[-1:], 1)
    try:
        return int(text) if unit == 1 else round(float(text[:-1]) * unit)
    except (ValueError, OverflowError):
        raise InputError(
            f"{_flag(name)} must be a size such as 4096 or 32K, not {text!r:.60}"
        ) from None


def json_object(name: str, text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{_flag(name)} is not valid JSON: {error}") from None
    if not isinstance(value, dict | None):
        raise InputError(f"{_flag(name)} must be a JSON object, not {text!r:.60}")
    return value


def output_file(flag: str, purpose: str, *short: str) -> Any:
    """An option for a file that is written at the end, and so is checked at the start."""

    def writable(file: Path | None) -> Path | None:
        if file and not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
            raise InputError(f"{flag}: {file.parent} is not a folder that can be written to")
        return file

    return typer.Option(
        flag, *short, dir_okay=False, writable=True, callback=writable, help=purpose
    )


JsonFile = Annotated[Path | None, output_file("--json", "Write the figures here too.")]


def refuse_overwrite(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    taken = {file.resolve() for file in inputs if file}
    for file in filter(None, outputs):
        if file.resolve() in taken:
            raise InputError(f"{file} is named twice, and would be written over")
        taken.add(file.resolve())


def write_json(file: Path | None, report: dict[str, Any]) -> None:
    if file:
        file.write_text(json.dumps(report, indent=2) + "\n")
