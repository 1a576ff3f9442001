"""Rewrites JSON schemas, and turns them into rules of a Lark grammar."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mtp_jax.sampling.structured import StructuredOutputsParams

# A space, or a line break and an indentation. With no bound, a model can write nothing else.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,40}"
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else", "contains"),
)


def rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Apply `change` to a schema and to every schema inside it, but to no name or constant."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMAS:
            result[key] = rewritten(value, change)
        elif key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            result[key] = {name: rewritten(item, change) for name, item in value.items()}
    return change(result)


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Allow only the listed properties, unless the schema says otherwise."""
    lists_some = "properties" in schema or "patternProperties" in schema
    return {"additionalProperties": False, **schema} if lists_some else schema


@dataclass(frozen=True)
class JsonStyle:
    """How a request wants its JSON written."""

    params: StructuredOutputsParams
    lenient: bool = False  # Whether to pass over the keywords that no grammar can enforce.

    def rule(self, schema: Mapping[str, Any]) -> str:
        """The right-hand side of a Lark rule that matches the schema's instances."""
        params = self.params
        if params.disable_additional_properties:
            schema = rewritten(schema, closed)
        options: dict[str, Any] = {"lenient": self.lenient, "coerce_one_of": self.lenient}
        if params.disable_any_whitespace:
            options["whitespace_flexible"] = False
        else:
            options["whitespace_pattern"] = params.whitespace_pattern or _WHITESPACE
        return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)


def literal(text: str) -> str:
    """A string in Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def pattern(regex: str) -> str:
    """A regular expression in Lark. As in JSON Schema, digits and word characters are ASCII."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(regex, 'dw')}/"
