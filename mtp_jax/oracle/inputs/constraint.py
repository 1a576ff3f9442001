"""What the engine under test may have allowed at each token of a constrained output.

Our own masks are known exactly. Another engine's are not: engines differ on whitespace, on the
spelling of fixed text, on escapes and on much of JSON Schema. So each position gets two masks, of
the tokens that every engine allows and of those that some engine may. A token is judged only where
the model gives next to no probability to the difference.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

import numpy as np

from mtp_jax.constraints.constraint import Constraint
from mtp_jax.constraints.reasoning import Phase
from mtp_jax.constraints.rules import Rules, compiled
from mtp_jax.constraints.vocabulary import Vocabulary
from mtp_jax.sampling.masks import Mask, holds, mask_of
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.sampling.structured import StructuredOutputsParams

_ANY_WHITESPACE = r"[\x20\x09\x0A\x0D]+"
_BUDGET_DOUBT = 8  # Engines start to count at different tokens.
_IN_A_STRING = 0.9  # A mask with this share of the plain tokens is taken to be inside a string.
_LONGEST_WORD = 8  # Of JSON, such as `false` or an escape. An answer may be cut off within one.


class Position(NamedTuple):
    certain: Mask
    possible: Mask
    in_answer: bool


class Departure(NamedTuple):
    """The first token that the constraint forbids."""

    position: int
    is_proof: bool  # Otherwise another engine may read the request differently.


@dataclass(frozen=True)
class EngineConstraint:
    ours: Rules
    form: StructuredOutputsParams | None
    loosest: Rules | None = None  # None if the engine is this one.

    @staticmethod
    def of(
        params: SamplingParams,
        prompt: list[int],
        tokens: list[int],
        vocabulary: Vocabulary,
        *,
        is_ours: bool,
    ) -> "EngineConstraint | None":
        rules = Rules.of(params, prompt, vocabulary)
        form = params.structured_outputs
        if not (rules.depend_on_output or rules.bad_tokens):
            return None
        if is_ours:
            return EngineConstraint(rules, form)
        if form is None or form.tools:  # No two engines have the same grammar for tool calls.
            return EngineConstraint(rules, form, replace(rules, matcher=None, budget=None))
        loose = replace(form, whitespace_pattern=_ANY_WHITESPACE, disable_any_whitespace=False)

        def starting_in(phase: Phase) -> EngineConstraint:
            ours = replace(rules, first_phase=phase, matcher=compiled(form, vocabulary, phase))
            matcher = compiled(loose, vocabulary, phase, any_spelling=True)
            return EngineConstraint(ours, form, replace(ours, matcher=matcher, budget=None))

        # An engine with no reasoning parser applies its grammar from the first token.
        at_once = starting_in(Phase.ANSWER)
        if rules.first_phase is Phase.ANSWER or at_once.departure(tokens) is None:
            return at_once
        return starting_in(rules.first_phase)

    def positions(self, tokens: Sequence[int]) -> Iterator[Position]:
        """Yield without end. After a token that the constraint forbids, nothing is known."""
        yield from self._followed(tokens)
        everything = self.ours.vocabulary.everything
        yield from repeat(Position(np.zeros_like(everything), everything, False))

    def departure(self, tokens: Sequence[int]) -> Departure | None:
        answer_start = None
        for index, position in enumerate(self._followed(tokens)):
            if position.in_answer and answer_start is None:
                answer_start = index
            if not holds(position.possible, tokens[index]):
                start = index if answer_start is None else answer_start
                return Departure(index, self._is_proof(tokens[start:], index - start))
        return None

    def _is_proof(self, answer: Sequence[int], offset: int) -> bool:
        """An engine that does not know a field ignores it, and so departs at once."""
        form = self.form
        if self.loosest is None:
            return True
        vocabulary = self.ours.vocabulary
        ends = vocabulary.frontend.end_tokens
        texts = [vocabulary.token_bytes[token] for token in answer if token not in ends]
        if form is None or form.grammar or form.tools or not b"".join(texts[:offset]).strip():
            return False
        if form.regex or form.choice:  # Dialects differ on what a digit or a letter is.
            return b"".join(texts[offset : offset + 1]).isascii()
        return _is_broken_json(b"".join(texts).decode(errors="replace"), len(texts) < len(answer))

    def _followed(self, tokens: Sequence[int]) -> Iterator[Position]:
        vocabulary = self.ours.vocabulary
        ours = Constraint(replace(self.ours, budget=None) if self.loosest else self.ours)
        loosest = Constraint(self.loosest) if self.loosest else ours
        for token in tokens:
            in_answer = loosest.progress.phase is Phase.ANSWER
            allowed = loosest.allowed()
            if self.loosest is None:
                yield Position(allowed, allowed, in_answer)
            else:
                possible = vocabulary.everything if self.form and not in_answer else allowed
                yield Position(self._certain(ours, loosest), possible, in_answer)
            if not holds(allowed, token) or (self.form and token in vocabulary.frontend.end_tokens):
                return
            for constraint in {ours, loosest}:
                constraint.push(token)

    def _certain(self, ours: Constraint, loosest: Constraint) -> Mask:
        vocabulary = self.ours.vocabulary
        form = self.form
        progress = loosest.progress
        allowed = loosest.allowed()
        nothing = np.zeros_like(allowed)
        if progress.phase is not Phase.ANSWER:
            budget = self.ours.budget
            may_close = budget is not None and progress.tokens >= budget - _BUDGET_DOUBT
            return nothing if may_close else allowed
        if form is None:
            return allowed
        # Only we allow a blank line after the reasoning.
        if form.tools or (progress.tokens == 0 and self.ours.first_phase is Phase.REASONING):
            return nothing
        if form.regex or form.choice or form.grammar:
            return ours.allowed() & ~mask_of(vocabulary.frontend.end_tokens, vocabulary.size)
        plain = _plain_tokens(vocabulary)
        share = np.bitwise_count(allowed & plain).sum() / np.bitwise_count(plain).sum()
        return allowed & plain if share > _IN_A_STRING else nothing


@lru_cache(1)
def _plain_tokens(vocabulary: Vocabulary) -> Mask:
    """Those that can neither end a JSON string nor begin an escape in it."""
    texts = (text.decode(errors="replace") for text in vocabulary.token_bytes)
    plain = (
        token
        for token, text in enumerate(texts)
        if text and text.isprintable() and set(text).isdisjoint('"\\\ufffd')
    )
    return mask_of(plain, vocabulary.size)


def _is_broken_json(text: str, is_finished: bool) -> bool:
    try:
        json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        is_cut = error.msg.startswith("Unterminated") or error.pos >= len(text) - _LONGEST_WORD
        return is_finished or not is_cut
    except (ValueError, RecursionError):  # A number or a nesting that is too long for Python.
        pass
    return False
