"""Parses Qwen's two ways of writing what lies between `<tool_call>` and `</tool_call>`.

    {"name": "f", "arguments": {"key": "value"}}                       Qwen3-Next
    <function=f> <parameter=key> value </parameter> </function>        Qwen3.5 and later

The second form quotes nothing, so a value may hold any of its tags. Text that could mean either of
two calls is taken to be no call at all.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from mtp_jax.text.tool_schemas import Parameters, Tools

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"
FUNCTION_START = "<function="
FUNCTION_END = "</function>"
FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")

_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>")
_FUNCTION_END = re.compile(r"\s*</function>")
_CALL_START = re.compile(r"\s*<tool_call>")
_CALL_END = re.compile(r"\s*</tool_call>")
_JSON_START = re.compile(r"\s*(?=\{)")
# The tags that matter within a value. Two of them do so only if the rest of a call follows.
_MORE = r"(?=\s*(?:<parameter=|</function>))"
_TAG = re.compile(
    rf"(?P<closes></parameter>{_MORE})|(?P<nests><function=[^<>\n]+>{_MORE})"
    r"|(?P<ends></function>)|(?<=\n)<parameter=(?P<key>[^<>\n]+)>"
)
# If any other text follows `</function>`, that may have been part of a value.
_ONLY_TAGS = re.compile(r"</function>\s*(</tool_call>\s*)?(<tool_call>\s*)?")
_ARGUMENT_KEYS = {"arguments", "parameters"}


@dataclass(frozen=True)
class ToolCall:
    """A call of one of the tools that the request offered."""

    name: str
    arguments: str  # A JSON object.


class Malformed(Exception):
    """The text is no call."""


class InsideValue(Exception):
    """The text ends within an argument, so more of it may yet make a call."""


def read_wrapped(text: str, tools: Tools, *, last: bool) -> tuple[list[ToolCall], int]:
    """Read what follows `<tool_call>`. Return the calls, and the end of `</tool_call>`.

    That tag may be missing after a call that is otherwise whole, if another call follows or the
    `last` text ends there.
    """
    calls: list[ToolCall] = []
    position = 0
    while not (calls and (end := _CALL_END.match(text, position))):
        if calls and last and not text[position:].strip():
            return calls, len(text)
        if calls and (reopened := _CALL_START.match(text, position)):
            position = reopened.end()
        if start := _JSON_START.match(text, position):
            call, position = _read_json(text, start.end())
        else:
            is_closed = text.find(CALL_END, position) >= 0
            call, position = read_function(text, tools, position, last=last and is_closed)
        calls.append(call)
    return calls, end.end()


def looks_like_a_call(text: str) -> bool:
    return bool(_JSON_START.match(text) or FUNCTION.match(text))


def read_function(text: str, tools: Tools, position: int, *, last: bool) -> tuple[ToolCall, int]:
    """Read a `<function>` element, and return its end too. If `last`, no more text will come."""
    if not (opening := FUNCTION.match(text, position)):
        raise Malformed
    name = opening[1].strip()
    parameters = Parameters(name, tools)
    arguments = {}
    position = opening.end()
    while opening := _PARAMETER.match(text, position):
        key = opening[1].strip()
        end, position = _value_end(text, opening.end(), parameters, last)
        if key in arguments:
            raise Malformed
        value = text[opening.end() : end].removeprefix("\n").removesuffix("\n")
        arguments[key] = parameters.typed(key, value)
    if not (closing := _FUNCTION_END.match(text, position)):
        raise Malformed
    return _call(name, arguments), closing.end()


def _value_end(text: str, start: int, parameters: Parameters, last: bool) -> tuple[int, int]:
    """Return where a value ends, and where the text goes on after its closing tag, if it has one.

    Models sometimes leave that tag out. `</function>` then ends the value, but that is known only
    if another call begins, or the text ends, straight after it.
    """
    depth = 0  # Of the whole calls that the value quotes.
    unclosed = None
    for tag in _TAG.finditer(text, start):
        if (
            tag["nests"]
            and unclosed is not None
            and _ONLY_TAGS.fullmatch(text, unclosed, tag.start())
        ):
            break
        if tag["nests"] or (tag["ends"] and depth):
            depth += 1 if tag["nests"] else -1
        elif depth:
            continue
        elif tag["ends"]:
            unclosed = tag.start()
        elif tag["closes"]:
            _require_no_open_parameter(text[start : tag.start()])
            return tag.span()
        elif unclosed is None and tag["key"].strip() in parameters:
            return tag.start(), tag.start()
    else:
        if not last or unclosed is None or not _ONLY_TAGS.fullmatch(text, unclosed):
            raise InsideValue
    _require_no_open_parameter(text[start:unclosed])
    return unclosed, unclosed


def _require_no_open_parameter(value: str) -> None:
    """A line that opens an unlisted parameter may be part of the value, or the start of another."""
    if value.count("\n<parameter=") > value.count("</parameter>"):
        raise Malformed


def _read_json(text: str, position: int) -> tuple[ToolCall, int]:
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)
    try:
        call, end = decoder.raw_decode(text, position)
    except (ValueError, RecursionError):
        has_open_string = re.sub(r"\\.", "", text[position:]).count('"') % 2
        raise (InsideValue if has_open_string else Malformed) from None
    # With no such key, any others may be the arguments under a name that we do not know.
    keys = call.keys() & _ARGUMENT_KEYS
    if len(keys) > 1 or (not keys and call.keys() - {"name", "type", "id"}):
        raise Malformed
    arguments = call[keys.pop()] if keys else {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError):
            raise Malformed from None
    return _call(call.get("name"), arguments), end


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key is repeated")
    return fields


def _call(name: object, arguments: object) -> ToolCall:
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise Malformed
    try:
        return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError):
        raise Malformed from None
