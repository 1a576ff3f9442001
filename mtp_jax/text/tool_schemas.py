"""Reads the unquoted text of a tool's argument as the type that the tool's JSON schema gives it."""

import ast
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Tools = Sequence[Mapping[str, Any]]

_SCHEMA_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number", "integer"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
# Schemas that were made from a program's own types may keep their names.
_ALIASES = {
    **{"int": "integer", "long": "integer", "float": "number", "double": "number"},
    **{"bool": "boolean", "list": "array", "dict": "object", "str": "string"},
}
# What `json` and `ast.literal_eval` raise for text that they cannot read, or a value JSON lacks.
_UNREADABLE = ValueError, SyntaxError, TypeError, RecursionError, MemoryError


class Parameters:
    """The parameters of the tool with this name. One that was not offered has none."""

    def __init__(self, name: str, tools: Tools) -> None:
        functions = [_get(tool, "function") or tool for tool in tools]
        named = [function for function in functions if _get(function, "name") == name]
        self.is_offered = bool(named)
        self._root = _get(named[0], "parameters") if named else None

    def __contains__(self, key: str) -> bool:
        return bool(self._schemas_of(key))

    def typed(self, key: str, text: str) -> Any:
        """Read a value as a type other than a string if the schema allows, or keep it as text."""
        schemas = self._schemas_of(key)
        others = [_get(branch, "additionalProperties") for branch in self._branches(self._root)]
        schemas = schemas or [schema for schema in others if isinstance(schema, Mapping)]
        allowed = self._allowed_types(schemas) - {"string"} if schemas else set()
        for parse in (json.loads, ast.literal_eval) if allowed else ():  # Templates write `True`.
            try:
                value = parse(text.strip())
                json.dumps(value, allow_nan=False)
            except _UNREADABLE:
                continue
            if _SCHEMA_TYPES.get(type(value), set()) & allowed:
                return value
        return text

    def _schemas_of(self, key: str) -> list[Any]:
        found = (_get(_get(branch, "properties"), key) for branch in self._branches(self._root))
        return [schema for schema in found if schema is not None]

    def _allowed_types(self, schemas: list[Any]) -> set[str]:
        """If none of the schemas names a type, all are allowed."""
        types = set()
        for branch in self._branches(*schemas):
            names = (name for name in _as_list(branch.get("type")) if isinstance(name, str))
            types |= {_ALIASES.get(name.lower(), name.lower()) for name in names}
            constant = [branch["const"]] if "const" in branch else []
            for value in _as_list(branch.get("enum")) + constant:
                types |= _SCHEMA_TYPES.get(type(value), set())
        return types or set().union(*_SCHEMA_TYPES.values())

    def _branches(self, *schemas: Any) -> Iterator[Mapping[str, Any]]:
        """Yield the schemas, and once each all that they refer to or combine."""
        pending = list(schemas)
        seen = set()
        while pending:
            schema = pending.pop()
            if isinstance(schema, Mapping) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                pending.append(referred_to(self._root, schema.get("$ref")))
                for key in ("anyOf", "oneOf", "allOf"):
                    pending += _as_list(schema.get(key))


def referred_to(root: Any, reference: object) -> Any:
    """The part of a schema that a `$ref` within it points at, or None."""
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    schema = root
    for part in reference.split("/")[1:]:
        schema = _get(schema, part.replace("~1", "/").replace("~0", "~"))
    return schema


def _get(mapping: Any, key: str) -> Any:
    return mapping.get(key) if isinstance(mapping, Mapping) else None


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
