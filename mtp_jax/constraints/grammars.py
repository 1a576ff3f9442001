"""Writes the grammar for a `StructuredOutputsParams`, in llguidance's JSON form."""

import json
from collections.abc import Mapping

from mtp_jax.constraints.schemas import JsonStyle, literal, pattern
from mtp_jax.constraints.tool_grammar import ToolGrammar
from mtp_jax.errors import InputError, first_line
from mtp_jax.sampling.structured import StructuredOutputsParams
from mtp_jax.text.frontend import Frontend


def grammar_of(
    params: StructuredOutputsParams,
    frontend: Frontend,
    *,
    after_reasoning: bool,
    any_spelling: bool = False,
) -> str:
    """Where the text is fixed, a grammar allows only its usual tokens, unless `any_spelling`."""
    rules = ['%llguidance {"no_forcing": true}'] if any_spelling else []
    choices = []
    nested = []
    if params.grammar:
        choices.append("@content")
        nested.append({"name": "content", "lark_grammar": _as_lark(params.grammar)})
    elif content := _content_rule(params):
        # As a terminal, a list of choices costs the parser one item however long it is.
        name = "CONTENT" if params.choice else "content"
        choices.append(name)
        rules.append(f"{name}: {content}")
    if params.tools:
        rules += ToolGrammar(params, frontend).rules
        choices.append("calls" if choices or params.require_tool_call else "prose_or_calls")
    # The model has learnt to put a blank line after `</think>`.
    gap = "/\\n{1,2}/? " if after_reasoning and choices != ["prose_or_calls"] else ""
    rules.append(f"start: {gap}({' | '.join(choices)})")
    return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *nested]})


def _content_rule(params: StructuredOutputsParams) -> str | None:
    if params.regex:
        return pattern(params.regex)
    if params.choice:
        return " | ".join(map(literal, params.choice))
    if isinstance(params.json, Mapping):
        return JsonStyle(params).rule(params.json)
    return JsonStyle(params).rule({"type": "object"}) if params.json_object else None


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar)
    except Exception as error:  # The converter raises the bare class.
        raise InputError(
            f"the grammar is neither Lark nor GBNF: {first_line(error):.200}"
        ) from None
