"""The grammar of a call's arguments in Qwen's `<parameter=...>` format.

A string is written bare there, and any other value as JSON. Whatever this grammar allows,
`text/tool_calls.py` must read back as arguments that fit the schema.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from mtp_jax.constraints.schemas import JsonStyle, literal, pattern, rewritten
from mtp_jax.errors import InputError, require_int
from mtp_jax.text.tool_schemas import referred_to

Schema = dict[str, Any]
Define = Callable[[str, str], str]
"""Adds a rule, given a stem for its name and its right-hand side, and returns its name."""

BARE_TEXT = r"/(?s:.*)/ & ~/(?s:.*)(<\/parameter>|<parameter=|<function=)(?s:.*)/"
_VALUE_END = literal("\n</parameter>\n")
_MAX_BRANCHES = 1024
_MAX_DEPTH = 32
_UNCHECKED = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$comment", "$schema", "$id", "$defs", "definitions", "discriminator", "type"),
}
_OF_STRINGS = {"minLength", "maxLength", "pattern", "format"}
_OF_OBJECTS = {"properties", "required", "additionalProperties"}
_OF_OTHER_TYPES = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "minItems", "maxItems", *_OF_OBJECTS),
}
_DAY = (
    r"[1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|[1-9]\d(0[48]|[2468][048]|[13579][26])-02-29|([2468][048]|[13579][26])00-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[-+]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[a-zA-Z\d]([-a-zA-Z\d]{0,61}[a-zA-Z\d])?"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    "date": _DAY,
    "time": _TIME,
    "date-time": f"({_DAY})T{_TIME}",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[-+%\w]+(\.[-+%\w]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": r"[a-z][-+.a-z\d]*:([-\w.~:/?@!$&'()*+,;=]|%[\da-fA-F]{2})*",
}
# How a bare text would have to start for the parser to read it as another type.
_STARTS = {"integer": r"\-+.\d", "number": r"\-+.\d", "array": r"\[", "object": r"\{"}
_WORDS = {"null": ["null"], "boolean": ["true", "false"]}


class XmlArguments:
    """Writes the rules for one tool, whose `parameters` are the schema `root`."""

    def __init__(self, root: Schema, style: JsonStyle, define: Define) -> None:
        self._root = root
        self._style = style
        self._define = define

    def rule(self) -> str:
        objects = [one for one in self._branches(self._root) if one.get("type") in (None, "object")]
        if not objects:
            raise InputError("its parameters must be an object")
        return self._define("arguments", " | ".join(map(self._object, objects)))

    def _object(self, schema: Schema) -> str:
        self._require_only(schema, _OF_OBJECTS)
        listed = schema.get("properties") or {}
        required = schema.get("required") or []
        if not (isinstance(listed, dict) and isinstance(required, list)):
            raise InputError("properties must be an object, and required a list")
        others = schema.get("additionalProperties", True)
        keys = dict.fromkeys([*listed, *map(str, required)])
        if not keys and schema.get("additionalProperties"):
            return f'("<parameter=" /[-\\w.]{{1,64}}/ ">\\n" {self._value(others)})*'
        parts = []
        for key in keys:
            if key != key.strip() or not re.fullmatch(r"[^<>\n]+", key):
                raise InputError(f"the name {key!r:.60} cannot be written in <parameter=...>")
            if listed.get(key) is False and key not in required:
                continue
            opening = literal(f"<parameter={key}>\n")
            optional = "" if key in required else "?"
            parts.append(f"({opening} {self._value(listed.get(key, others))}){optional}")
        return " ".join(parts) or '""'

    def _value(self, schema: Any) -> str:
        """A value and its closing tag. Bare text ends only at that tag, so they are one token."""
        branches = self._branches(schema)
        strings = list(filter(_is_string, branches))
        if not strings:
            return f"{self._json(schema)} {_VALUE_END}"
        others = [branch for branch in branches if not _is_string(branch)]
        texts = [self._text(branch) for branch in strings]
        if starts := "".join(_STARTS.get(_kind(branch), "") for branch in others):
            unlike = f"~/[\\s(]*[{starts}](?s:.*)/"
            texts = [
                text if "const" in branch else f"({text}) & {unlike}"
                for text, branch in zip(texts, strings, strict=True)
            ]
        for branch in others:
            if _kind(branch) in _WORDS:
                words = (
                    [json.dumps(branch["const"])] if "const" in branch else _WORDS[_kind(branch)]
                )
                texts += map(literal, words)
        choices = [self._define("TEXT", f"({' | '.join(texts)}) {_VALUE_END}")]
        if rest := [branch for branch in others if _kind(branch) not in _WORDS]:
            choices.append(f"{self._json({'anyOf': rest})} {_VALUE_END}")
        return f"({' | '.join(choices)})"

    def _text(self, schema: Schema) -> str:
        if "const" in schema:
            return literal(schema["const"])
        self._require_only(schema, _OF_STRINGS | _OF_OTHER_TYPES)
        conditions = ["BARE_TEXT"]
        if schema.keys() & {"minLength", "maxLength"}:
            least = require_int("minLength", schema.get("minLength", 0), 0)
            most = require_int("maxLength", schema.get("maxLength", 2**31 - 1), least)
            conditions.append(f"/(?s:.{{{least},{most if 'maxLength' in schema else ''}}})/")
        if "pattern" in schema:
            conditions.append(pattern(_whole_match(str(schema["pattern"]))))
        if regex := _FORMATS.get(str(schema.get("format"))):
            conditions.append(pattern(regex))
        elif "format" in schema and not self._style.lenient:
            raise InputError(f"the format {schema['format']!r:.60} is not supported")
        return " & ".join(conditions)

    def _json(self, schema: Any) -> str:
        """The part becomes a schema of its own, which takes the root along if it refers to it."""
        part = {"allOf": [rewritten(schema, _moved_reference)]}
        if part["allOf"] == [schema]:
            return self._define("value", self._style.rule(part))
        root = {key: value for key, value in self._root.items() if key not in ("$id", "$schema")}
        definitions = {"$defs": {"root": rewritten(root, _moved_reference)}}
        return self._define("value", self._style.rule(part | definitions))

    def _branches(self, schema: Any) -> list[Schema]:
        """The alternatives in a schema. Each has one type at most, and no reference or `enum`."""
        branches = []
        for branch in self._expanded(schema, depth=0):
            branches.append(branch)
            if len(branches) > _MAX_BRANCHES:
                raise InputError(f"a parameter has more than {_MAX_BRANCHES} alternatives")
        return branches

    def _expanded(self, schema: Any, depth: int) -> Iterator[Schema]:
        if depth > _MAX_DEPTH:
            raise InputError("a parameter refers to itself, or is nested too deeply")
        if not isinstance(schema, dict | bool):
            raise InputError(f"a schema must be an object, not {schema!r:.60}")
        if isinstance(schema, bool):
            yield from [{}] * schema
            return
        keyword, options = self._options(schema)
        if keyword is None:
            yield schema
            return
        rest = {key: value for key, value in schema.items() if key != keyword}
        for option in options:
            for merged in self._merged(rest, option):
                yield from self._expanded(merged, depth + 1)

    def _options(self, schema: Schema) -> tuple[str | None, list[Any]]:
        """A keyword that offers other schemas, and those schemas."""
        if "$ref" in schema:
            target = referred_to(self._root, schema["$ref"])
            if target is None:
                raise InputError(f"{schema['$ref']!r:.80} refers to nothing in the schema")
            return "$ref", [target]
        for keyword in ("allOf", "anyOf", "oneOf", "enum", "type"):
            given = schema.get(keyword)
            if not isinstance(given, list) or (keyword == "allOf" and len(given) != 1):
                continue
            if keyword == "oneOf" and not self._style.lenient:
                self._define("unused", self._json({"oneOf": given}))  # It refuses an overlap.
            key = {"enum": "const", "type": "type"}.get(keyword)
            return keyword, [{key: item} for item in given] if key else given
        return None, []

    def _merged(self, outer: Schema, inner: Any) -> list[Schema]:
        """What fits both, as a list that is empty if nothing does."""
        if not isinstance(inner, dict):
            return [outer] * bool(inner)
        for key in (outer.keys() & inner.keys()) - _UNCHECKED:
            if outer[key] != inner[key] and not self._style.lenient:
                raise InputError(f"{key} is given twice for one parameter, which is not supported")
        merged = outer | inner
        kinds = [one["type"] for one in (outer, merged) if isinstance(one.get("type"), str)]
        kinds += [_kind(merged)] * ("const" in merged)
        return [merged] * (len({kind.replace("integer", "number") for kind in kinds}) < 2)

    def _require_only(self, schema: Schema, known: set[str]) -> None:
        unknown = [key for key in schema.keys() - known - _UNCHECKED if not key.startswith("x-")]
        if unknown and not self._style.lenient:
            raise InputError(f"the keyword {min(unknown):.60} is not supported")


def _kind(schema: Schema) -> str:
    if "const" not in schema:
        return str(schema.get("type"))
    kinds = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return kinds.get(type(schema["const"]), "number")


def _is_string(schema: Schema) -> bool:
    if "const" in schema or "type" in schema:
        return _kind(schema) == "string"
    return schema.keys().isdisjoint({*_OF_OTHER_TYPES, "allOf"})


def _whole_match(regex: str) -> str:
    """A schema's pattern may match anywhere in a string, and a grammar's must match all of it."""
    before = "" if regex.startswith("^") else "(?s:.*)"
    inner = regex.removeprefix("^")
    is_anchored = re.search(r"(?<!\\)(\\\\)*\$$", inner)
    return f"{before}(?:{inner[:-1]})" if is_anchored else f"{before}(?:{inner})(?s:.*)"


def _moved_reference(schema: Schema) -> Schema:
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        return schema | {"$ref": f"#/$defs/root{reference[1:]}"}
    return schema
