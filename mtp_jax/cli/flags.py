"""Flags that several commands share: the engine's options, and the files that a command writes.

Typer reads a command's flags from its signature. So `with_flags` adds a keyword parameter to that
signature for each field of a dataclass, and hands the command one dict of those that were given.
"""

import inspect
import json
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import Field, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, require_int
from mtp_jax.utils.settings import allowed_types

Command = Callable[..., None]
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def with_engine_flags(command: Command, as_text: Collection[str] = ()) -> Command:
    """Give a command a flag for each engine option. Its argument `engine` gets those given.

    The options named in `as_text` are passed on as they were typed, without being parsed.
    """
    offered = [option for option in fields(Options) if option.metadata.get("has_flag", True)]
    return with_flags(command, "engine", offered, "Engine", as_text)


def with_flags(
    command: Command,
    argument: str,
    settings: Sequence[Field[Any]],
    panel: str,
    as_text: Collection[str] = (),
) -> Command:
    """Replace the command's parameter `argument` with a flag for each of the settings."""

    @wraps(command)
    def run(**values: Any) -> None:
        given = {}
        for setting in settings:
            name = setting.name
            value = values.pop(name)
            if value is None:
                continue
            if "metavar" in setting.metadata and name not in as_text:
                value = _PARSERS[setting.metadata["metavar"]](name, value)
            given[name] = value
        values[argument] = given
        command(**values)

    own = inspect.signature(command).parameters.values()
    parameters = [parameter for parameter in own if parameter.name != argument]
    parameters += [_parameter(setting, panel) for setting in settings]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(setting: Field[Any], panel: str) -> inspect.Parameter:
    """The parameter from which Typer makes a setting's flag. None stands for a flag left out."""
    kind = _flag_type(setting)
    flag = _flag(setting.name)
    spellings = [flag]
    if kind is bool and setting.default is not False:
        spellings = [f"{flag}/--no-{flag.removeprefix('--')}"]
    if "short_flag" in setting.metadata:
        spellings.append(setting.metadata["short_flag"])
    option = typer.Option(
        *spellings,
        help=setting.metadata["help"],
        metavar=setting.metadata.get("metavar"),
        rich_help_panel=panel,
    )
    return inspect.Parameter(
        setting.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


def _flag_type(setting: Field[Any]) -> Any:
    """A setting with a metavar is read as text and parsed here. A sequence's flag is repeated."""
    if "metavar" in setting.metadata:
        return str
    kinds = allowed_types(setting)
    for kind in kinds:
        if get_origin(kind) is Sequence:
            return list[get_args(kind)[0]]  # type: ignore[index,misc]
    return kinds[0]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _size(name: str, text: str) -> int:
    """Parse a size. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    unit = _UNITS.get(text[-1:], 1)
    try:
        return int(text) if unit == 1 else round(float(text[:-1]) * unit)
    except (ValueError, OverflowError):
        raise InputError(
            f"{_flag(name)} must be a size such as 4096 or 32K, not {text!r:.60}"
        ) from None


def _integer_or_word(name: str, text: str) -> int | str:
    """Parse an integer, and leave any other text for the setting's own check."""
    return int(text) if re.fullmatch(r"[-+]?\d{1,9}", text.strip()) else text


def json_object(name: str, text: str) -> Any:
    """Parse the JSON object, or null, that was given to the flag of the option `name`."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{_flag(name)} is not valid JSON: {error}") from None
    if not isinstance(value, dict | None):
        raise InputError(f"{_flag(name)} must be a JSON object, not {text!r:.60}")
    return value


def imported(name: str, text: str) -> Any:
    """Import MODULE:NAME, also from the current folder. A class or a function is then called."""
    sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(text.replace(".py:", ":"))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{_flag(name)} cannot import {text!r:.80}: {error}") from None
    return found() if callable(found) else found


_PARSERS: dict[str, Callable[[str, str], Any]] = {
    "JSON": json_object,
    "K": _integer_or_word,
    "MODULE:NAME": imported,
    "SIZE": _size,
}


def number_list(flag: str, text: str, low: int, high: int) -> list[int]:
    """Parse integers that are separated by commas or spaces. They come sorted, each one once."""
    numbers = set()
    for part in text.replace(",", " ").split() or [""]:
        value = int(part) if re.fullmatch(r"\d{1,30}", part) else part
        numbers.add(require_int(f"each of {flag}", value, low, high))
    return sorted(numbers)


def output_file(flag: str, purpose: str, *short: str) -> Any:
    """An option for a file that is written at the end, so its folder is checked at the start."""

    def writable(file: Path | None) -> Path | None:
        if file and not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
            raise InputError(f"{flag}: {file.parent} is not a folder that can be written to")
        return file

    return typer.Option(
        flag, *short, dir_okay=False, writable=True, callback=writable, help=purpose
    )


JsonFile = Annotated[Path | None, output_file("--json", "Also write the results to this file.")]


def refuse_overwrite(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse an output file that is also an input or another output."""
    taken = {file.resolve() for file in inputs if file}
    for file in filter(None, outputs):
        if file.resolve() in taken:
            raise InputError(f"{file} is named twice, and would be written over")
        taken.add(file.resolve())


def write_json(file: Path | None, report: dict[str, Any]) -> None:
    if file:
        file.write_text(json.dumps(report, indent=2) + "\n")
