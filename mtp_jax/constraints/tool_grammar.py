"""The grammar of tool calls, in either of the formats that Qwen's chat templates teach."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from mtp_jax.constraints.schemas import JsonStyle, closed, literal
from mtp_jax.constraints.xml_arguments import BARE_TEXT, XmlArguments
from mtp_jax.errors import InputError, located
from mtp_jax.sampling.structured import MAX_CHARACTERS, StructuredOutputsParams, function_of
from mtp_jax.text.tool_calls import CALL_END, CALL_START, FUNCTION_END, FUNCTION_START

_MAX_RULE_CHARACTERS = 4 * MAX_CHARACTERS  # Each parameter with a `$ref` repeats its whole schema.
# The parser would take a bare `<function=` for a call, which no schema had constrained.
_PROSE = f"/(?s:.*)/ & ~/(?s:.*)({CALL_START}|{FUNCTION_START})(?s:.*)/"


class CallSyntax(NamedTuple):
    """How a checkpoint writes its calls."""

    is_xml: bool
    tag_ids: dict[str, int | None]  # For `CALL_START` and `CALL_END`, if they are single tokens.


class ToolGrammar:
    """`rules` defines `calls`, and `prose_or_calls`, which is text that may end with calls."""

    def __init__(self, params: StructuredOutputsParams, syntax: CallSyntax) -> None:
        self._params = params
        self._syntax = syntax
        self._size = 0
        self.rules = [f"BARE_TEXT: {BARE_TEXT}", f"PROSE: {_PROSE}"]
        functions = [self._function(function_of(tool)) for tool in params.tools or ()]
        start = self._tag(CALL_START)
        more = f' ("\\n" {start} call)*' if params.parallel_tool_calls else ""
        is_one_token = start != literal(CALL_START)
        self.rules += [
            f"call: ({' | '.join(functions)}) {self._tag(CALL_END)}",
            f"calls: {start} call{more}",
            f"opening{'' if is_one_token else '[lazy]'}: PROSE {start}",
            f"prose_or_calls: PROSE | opening call{more}",
        ]

    def _function(self, function: Mapping[str, Any]) -> str:
        """What lies between the tags of a call. Only a strict tool has all its schema enforced."""
        name = function["name"]
        style = JsonStyle(self._params, lenient=not function.get("strict"))
        schema = function.get("parameters") or {"properties": {}}
        with located(f"the tool {name:.60}"):
            if not isinstance(schema, dict):
                raise InputError(f"its parameters must be a JSON schema, not {schema!r:.60}")
            if not self._syntax.is_xml:
                opening = f'\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
                arguments = self._define("arguments", style.rule(_as_object(schema)))
                return " ".join([literal(opening), arguments, literal("}\n")])
            if name != name.strip() or re.search(r"[<>\n]", name):
                raise InputError("its name cannot be written in <function=...>")
            arguments = XmlArguments(schema, style, self._define).rule()
        opening = f"\n{FUNCTION_START}{name}>\n"
        return " ".join([literal(opening), arguments, literal(f"{FUNCTION_END}\n")])

    def _define(self, stem: str, expansion: str) -> str:
        self._size += len(expansion)
        if self._size > _MAX_RULE_CHARACTERS:
            raise InputError(f"the tools' grammar exceeds {_MAX_RULE_CHARACTERS:,} characters")
        name = f"{stem}_{len(self.rules)}"
        self.rules.append(f"{name}: {expansion}")
        return name

    def _tag(self, text: str) -> str:
        """llguidance matches an added token only by its id, and never as text."""
        token = self._syntax.tag_ids[text]
        return literal(text) if token is None else f"<[{token}]>"


def _as_object(schema: dict[str, Any]) -> dict[str, Any]:
    """Like the other format, this offers only the listed parameters."""
    if schema.get("type", "object") != "object":
        raise InputError("its parameters must be an object")
    listed: Any = schema.get("properties")
    required = schema.get("required", [])
    is_plain = isinstance(listed, dict) and schema.keys().isdisjoint({"allOf", "anyOf", "oneOf"})
    is_whole = is_plain and isinstance(required, list) and set(map(str, required)) <= {*listed}
    return {"type": "object", **(closed(schema) if is_whole else schema)}
