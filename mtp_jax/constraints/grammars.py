"""Writes the grammar for a `StructuredOutputsParams` in llguidance's JSON form, and compiles it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mtp_jax.constraints.schemas import JsonStyle, literal, pattern
from mtp_jax.constraints.tool_grammar import CallSyntax, ToolGrammar
from mtp_jax.errors import InputError, first_line
from mtp_jax.sampling.structured import StructuredOutputsParams

if TYPE_CHECKING:
    from llguidance import LLMatcher

# A mask's time grows with the square of the parses that are open, and every request waits for it.
_AMBIGUOUS_ROW_ITEMS = 400


@dataclass(frozen=True)
class GrammarRequest:
    """All that a grammar depends on."""

    params: StructuredOutputsParams
    calls: CallSyntax | None  # None if there are no tools.
    after_reasoning: bool
    any_spelling: bool  # Otherwise it allows only the usual tokens where the text is fixed.


def grammar_of(request: GrammarRequest) -> str:
    """This may take any time, so only a trial calls it."""
    params = request.params
    rules = ['%llguidance {"no_forcing": true}'] if request.any_spelling else []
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
    if request.calls:
        rules += ToolGrammar(params, request.calls).rules
        choices.append("calls" if choices or params.require_tool_call else "prose_or_calls")
    # The model has learnt to put a blank line after `</think>`.
    gap = "/\\n{1,2}/? " if request.after_reasoning and choices != ["prose_or_calls"] else ""
    rules.append(f"start: {gap}({' | '.join(choices)})")
    return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *nested]})


def new_matcher(tokenizer: Any, grammar: str, request: GrammarRequest) -> "LLMatcher":
    """llguidance releases the GIL meanwhile."""
    from llguidance import LLMatcher, LLParserLimits

    most_items = _AMBIGUOUS_ROW_ITEMS if request.params.grammar else None
    limits = LLParserLimits(max_items_in_row=most_items, verbose_errors=False)
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)


def failure_of(matcher: "LLMatcher") -> str:
    """llguidance's message, less its quotations from a grammar that the user did not write."""
    lines = matcher.get_error().partition("<state>")[0].splitlines()
    said = [line.strip() for line in lines if not re.match(r"\s*(\d+ \||\^|$)", line)]
    return re.sub(r"at \d+\(\d+\): (failed to compile JSON schema: )?", "", " ".join(said))[:400]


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
