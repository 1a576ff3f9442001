"""Qwen's two ways of writing what lies between `<tool_call>` and `</tool_call>`.

    {"name": "f", "arguments": {"key": "value"}}                       Qwen3-Next
    <function=f> <parameter=key> value </parameter> </function>        Qwen3.5 and later

The second quotes nothing, so a value's type comes from the tool's schema.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from mtp_jax.errors import InputError

Tools = Sequence[Mapping[str, Any]]

_FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>")
# A value ends only where another parameter, or nothing, follows. Models drop the closing tag too.
_VALUE_END = re.compile(r"</parameter>(?=\s*(?:<parameter=|\Z))")
_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number", "integer"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_UNREADABLE = ValueError, SyntaxError, TypeError, RecursionError, MemoryError


def ends_inside_a_value(body: str) -> bool:
    """Whether a closing tag after `body` would be part of an argument."""
    if body.lstrip().startswith("{"):
        return re.sub(r"\\.", "", body).count('"') % 2 == 1
    return "<parameter=" in body and not body.rstrip().endswith(("</function>", "</parameter>"))


def read_call(body: str, tools: Tools) -> tuple[str, str] | None:
    """The function's name and its arguments as a JSON object; None if `body` is no call."""
    with suppress(*_UNREADABLE):
        if tagged := _FUNCTION.fullmatch(body.strip()):
            name = tagged[1].strip()
            schemas = _parameter_schemas(name, tools)
            arguments = {key: _typed(x, schemas.get(key)) for key, x in _values(tagged[2]).items()}
        else:
            call = json.loads(body, strict=False)
            name = _get(call, "name")
            arguments = _get(call, "arguments", {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if name and isinstance(name, str) and isinstance(arguments, dict):
            return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return None


def _values(text: str) -> dict[str, str]:
    values = {}
    at = 0
    while opening := _PARAMETER.match(text, at):
        start = opening.end()
        closing = _VALUE_END.search(text, start)
        end, at = closing.span() if closing else (len(text), len(text))
        following = text.find("\n<parameter=", start, end)
        if following >= 0:
            end = at = following + 1
        values[opening[1].strip()] = text[start:end].removeprefix("\n").removesuffix("\n")
    if text[at:].strip():
        raise InputError("text outside any parameter")
    return values


def _typed(text: str, schema: Any) -> Any:
    """The value as a type that the schema allows. Templates write Python's `True` and `None`."""
    allowed = _allowed_types(schema) - {"string"}
    for read in (json.loads, ast.literal_eval) if allowed else ():
        with suppress(*_UNREADABLE):
            value = read(text.strip())
            json.dumps(value, allow_nan=False)
            if _TYPES.get(type(value), set()) & allowed:
                return value
    return text


def _allowed_types(schema: Any) -> set[str]:
    """A schema that names no type, such as a reference, allows any. No schema allows none."""
    if not isinstance(schema, Mapping):
        return set()
    types = {name for name in _listed(schema.get("type")) if isinstance(name, str)}
    for value in _listed(schema.get("enum")):
        types |= _TYPES.get(type(value), set())
    for key in ("anyOf", "oneOf", "allOf"):
        types = types.union(*map(_allowed_types, _listed(schema.get(key))))
    return types or set().union(*_TYPES.values())


def _parameter_schemas(name: str, tools: Tools) -> Mapping[str, Any]:
    for tool in tools:
        function = _get(tool, "function", tool)
        if _get(function, "name") == name:
            properties = _get(_get(function, "parameters"), "properties")
            return properties if isinstance(properties, Mapping) else {}
    return {}


def _get(mapping: Any, key: str, default: Any = None) -> Any:
    return mapping.get(key, default) if isinstance(mapping, Mapping) else None


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
