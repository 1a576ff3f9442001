"""What a request's parameters rule out. It is worked out once, for all of the request's samples."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mtp_jax.constraints.grammars import GrammarRequest
from mtp_jax.constraints.reasoning import Phase, prompt_ends_in_reasoning
from mtp_jax.constraints.tool_grammar import CallSyntax
from mtp_jax.constraints.vocabulary import Vocabulary
from mtp_jax.errors import CheckpointError, InputError
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.sampling.structured import StructuredOutputsParams
from mtp_jax.text.tool_calls import CALL_END, CALL_START

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_BAD_TOKENS = 8192


@dataclass(frozen=True)
class Rules:
    vocabulary: Vocabulary
    first_phase: Phase
    matcher: "LLMatcher | None"  # At the grammar's start.
    budget: int | None
    bad_tokens: list[int]  # The bad words of one token, which the sampler bans by itself.
    # By the length of a bad word less one: its other tokens, and the last ones that they ban.
    bad_endings: dict[int, dict[tuple[int, ...], list[int]]]

    @property
    def depend_on_output(self) -> bool:
        """Whether the host must write masks for every step."""
        return self.matcher is not None or self.budget is not None or bool(self.bad_endings)

    @staticmethod
    def of(params: SamplingParams, prompt: list[int], vocabulary: Vocabulary) -> "Rules":
        structured = params.structured_outputs
        budget = params.thinking_token_budget
        phase = Phase.ANSWER
        if structured or budget is not None:
            vocabulary.load()
            if prompt_ends_in_reasoning(prompt, vocabulary.frontend):
                phase = Phase.REASONING
            elif not structured:
                phase = Phase.UNDECIDED
        matcher = compiled(structured, vocabulary, phase) if structured else None
        bad_tokens = []
        bad_endings: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
        for *before, last in _bad_words(params, vocabulary):
            if before:
                bad_endings[len(before)].setdefault(tuple(before), []).append(last)
            else:
                bad_tokens.append(last)
        budget = None if phase is Phase.ANSWER else budget
        return Rules(vocabulary, phase, matcher, budget, bad_tokens, bad_endings)


def compiled(
    params: StructuredOutputsParams,
    vocabulary: Vocabulary,
    first_phase: Phase,
    *,
    any_spelling: bool = False,
) -> "LLMatcher":
    frontend = vocabulary.frontend
    calls = None
    if params.tools:
        tokenizer = frontend.need_tokenizer("a tool call")
        tag_ids = {tag: tokenizer.token_id(tag) for tag in (CALL_START, CALL_END)}
        calls = CallSyntax(frontend.writes_xml_calls, tag_ids)
    try:
        after_reasoning = first_phase is Phase.REASONING
        return vocabulary.matcher(GrammarRequest(params, calls, after_reasoning, any_spelling))
    except CheckpointError:
        raise
    except (InputError, RecursionError) as error:
        cause = error if isinstance(error, InputError) else "it is nested too deeply"
        raise InputError(f"structured_outputs cannot be enforced: {cause}") from None


def _bad_words(params: SamplingParams, vocabulary: Vocabulary) -> Iterator[list[int]]:
    """As in vLLM, a word is also banned after a space if that changes only its first token."""
    total = 0
    for word in params.bad_words or ():
        bare = vocabulary.encode(word.lstrip())
        spaced = vocabulary.encode(" " + word.lstrip())
        total += len(bare)
        if total > _MAX_BAD_TOKENS:
            raise InputError(f"bad_words have more than {_MAX_BAD_TOKENS} tokens in all")
        if not bare:
            raise InputError(f"bad_words has {word!r:.60}, for which there are no tokens")
        yield bare
        if len(spaced) == len(bare) and spaced[0] != bare[0]:
            yield spaced
