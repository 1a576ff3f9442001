"""Takes out of the tools that are not `strict` whatever keeps their grammar from compiling."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from mtp_jax.constraints.grammars import GrammarRequest
from mtp_jax.constraints.schemas import rewritten
from mtp_jax.errors import InputError
from mtp_jax.sampling.structured import StructuredOutputsParams, function_of

Schema = dict[str, Any]
Compile = Callable[[GrammarRequest], object]
"""Raises InputError for a grammar that cannot be compiled."""


def has_loose_tools(request: GrammarRequest) -> bool:
    return not all(function_of(tool).get("strict") for tool in request.params.tools or ())


def enforceable(request: GrammarRequest, compiled: Compile) -> GrammarRequest:
    def fits(parameters: Any) -> bool:
        tool = {"name": "f", "parameters": parameters}
        alone = StructuredOutputsParams(tools=[tool], require_tool_call=True)
        try:
            compiled(replace(request, params=alone))
        except InputError:
            return False
        return True

    def loosened(function: Mapping[str, Any]) -> Mapping[str, Any]:
        parameters = function.get("parameters")
        if function.get("strict") or not isinstance(parameters, dict) or fits(parameters):
            return function
        parameters = rewritten(parameters, partial(_without_bad_patterns, fits))
        if not fits(parameters):
            parameters = _by_parameter(parameters, fits)
        return {**function, "parameters": parameters}

    tools = [loosened(function_of(tool)) for tool in request.params.tools or ()]
    return replace(request, params=replace(request.params, tools=tools))


def _without_bad_patterns(fits: Callable[[Schema], bool], schema: Schema) -> Schema:
    """Regular expressions with lookarounds or backreferences are the usual cause."""
    if "pattern" not in schema:
        return schema
    if fits({"properties": {"text": {"type": "string", "pattern": schema["pattern"]}}}):
        return schema
    return {key: value for key, value in schema.items() if key != "pattern"}


def _by_parameter(root: Schema, fits: Callable[[Schema], bool]) -> Schema:
    """Each parameter keeps its whole schema, or else its type, or else may be anything."""
    listed = root.get("properties")
    if not isinstance(listed, dict):
        return {"additionalProperties": True}
    definitions: Schema = {key: root[key] for key in ("$defs", "definitions") if key in root}
    kept = {}
    for name, whole in listed.items():
        typed = {"type": whole["type"]} if isinstance(whole, dict) and "type" in whole else {}
        alone = {**definitions, "required": [name]}
        options = (one for one in (whole, typed) if fits(alone | {"properties": {name: one}}))
        kept[name] = next(options, {})
    required = root.get("required")
    return {
        **definitions,
        "properties": kept,
        "required": required if isinstance(required, list) else [],
    }
