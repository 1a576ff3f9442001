"""Parses Qwen's two ways of writing what lies between `<tool_call>` and `</tool_call>`.

    {"name": "f", "arguments": {"key": "value"}}                       Qwen3-Next
    <function=f> <parameter=key> value </parameter> </function>        Qwen3.5 and later

The second form quotes nothing, so a value's type has to come from the tool's JSON schema.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

Tools = Sequence[Mapping[str, Any]]

_FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>")
# A value may contain a closing tag, so that ends it only if another parameter or nothing follows.
_VALUE_END = re.compile(r"</parameter>(?=\s*(?:<parameter=|\Z))")
_SCHEMA_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number", "integer"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
# What `json` and `ast.literal_eval` raise for text that they cannot read, or a value JSON lacks.
_UNREADABLE = ValueError, SyntaxError, TypeError, RecursionError, MemoryError


def ends_inside_a_value(body: str) -> bool:
    """Whether a `</tool_call>` after `body` would be part of an argument, and not end the call."""
    if body.lstrip().startswith("{"):
        return re.sub(r"\\.", "", body).count('"') % 2 == 1
    return "<parameter=" in body and not body.rstrip().endswith(("</function>", "</parameter>"))


def read_call(body: str, tools: Tools) -> tuple[str, str] | None:
    """Return the function's name and its arguments as a JSON object, or None if it is no call."""
    if tagged := _FUNCTION.fullmatch(body.strip()):
        name = tagged[1].strip()
        arguments = _tagged_arguments(tagged[2], _parameter_schemas(name, tools))
    else:
        call = _parsed_json(body, strict=False)
        name = _get(call, "name")
        arguments = _get(call, "arguments", {})
        if isinstance(arguments, str):
            arguments = _parsed_json(arguments, strict=True)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        return None
    try:
        return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        return None


def _parsed_json(text: str, *, strict: bool) -> Any:
    try:
        return json.loads(text, strict=strict)
    except (ValueError, RecursionError):
        return None


def _tagged_arguments(text: str, schemas: Mapping[str, Any]) -> dict[str, Any] | None:
    """Parse a run of `<parameter>` elements. Return None if there is text outside them."""
    arguments = {}
    position = 0
    while opening := _PARAMETER.match(text, position):
        start = opening.end()
        closing = _VALUE_END.search(text, start)
        end = closing.start() if closing else len(text)
        position = closing.end() if closing else len(text)
        following = text.find("\n<parameter=", start, end)
        if following >= 0:  # The model left out the closing tag.
            end = following + 1
            position = end
        name = opening[1].strip()
        value = text[start:end].removeprefix("\n").removesuffix("\n")
        try:
            arguments[name] = _typed(value, _allowed_types(schemas.get(name)))
        except RecursionError:  # The schema is nested too deeply to read.
            return None
    return None if text[position:].strip() else arguments


def _typed(text: str, allowed: set[str]) -> Any:
    """Read a value as one of the `allowed` types other than a string, or else keep it as text."""
    allowed = allowed - {"string"}
    if not allowed:
        return text
    for parse in (json.loads, ast.literal_eval):  # Templates write Python's `True` and `None`.
        try:
            value = parse(text.strip())
            json.dumps(value, allow_nan=False)
        except _UNREADABLE:
            continue
        if _SCHEMA_TYPES.get(type(value), set()) & allowed:
            return value
    return text


def _allowed_types(schema: Any) -> set[str]:
    """The JSON types that a parameter's schema allows.

    A schema that names no type, such as a reference, allows all. A missing schema allows none.
    """
    if not isinstance(schema, Mapping):
        return set()
    types = {name for name in _as_list(schema.get("type")) if isinstance(name, str)}
    for value in _as_list(schema.get("enum")):
        types |= _SCHEMA_TYPES.get(type(value), set())
    for key in ("anyOf", "oneOf", "allOf"):
        for member in _as_list(schema.get(key)):
            types |= _allowed_types(member)
    return types or set().union(*_SCHEMA_TYPES.values())


def _parameter_schemas(name: str, tools: Tools) -> Mapping[str, Any]:
    for tool in tools:
        function = _get(tool, "function", tool)
        if _get(function, "name") == name:
            properties = _get(_get(function, "parameters"), "properties")
            return properties if isinstance(properties, Mapping) else {}
    return {}


def _get(mapping: Any, key: str, default: Any = None) -> Any:
    return mapping.get(key, default) if isinstance(mapping, Mapping) else None


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
