"""A checkpoint's tokens as llguidance sees them, and the grammars that are compiled for them."""

import re
import threading
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from mtp_jax.errors import CheckpointError, InputError, first_line
from mtp_jax.sampling.masks import Mask, mask_of, mask_words
from mtp_jax.text.frontend import Frontend
from mtp_jax.text.reply import THINK_END

if TYPE_CHECKING:
    from llguidance import LLMatcher

_CACHED_GRAMMARS = 128
# A mask's time grows with the square of the parses that are open, and every request waits for it.
_AMBIGUOUS_ROW_ITEMS = 400
_CLOSING = THINK_END.encode()


class Vocabulary:
    """Any thread may use it. Nothing is loaded until a request has a constraint."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.size = frontend.vocab_size
        self.matcher = lru_cache(_CACHED_GRAMMARS)(self._compile)
        """A grammar's matcher at its start. It is shared, so copy it before you advance it."""
        self._loading = threading.Lock()

    def load(self) -> None:
        """Do now what the first constraint would do, which takes seconds for a large tokenizer."""
        with self._loading:
            _ = self.reasoning_masks

    @cached_property
    def everything(self) -> Mask:
        return mask_of(range(self.size), self.size)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return [self._tokenizer.decode_bytes([token]) for token in range(self.size)]

    @cached_property
    def closing_tokens(self) -> list[int]:
        """How the model would write `</think>`."""
        return self.encode(THINK_END)

    @cached_property
    def reasoning_masks(self) -> list[Mask]:
        """What reasoning may hold if a grammar follows, by how much of `</think>` it ends with.

        It may not end the output, and a token that closes it may not also begin the answer.
        """
        closers = [(token, text) for token, text in enumerate(self.token_bytes) if b">" in text]
        masks = []
        for matched in range(len(_CLOSING)):
            overrunning = [
                token
                for token, text in closers
                if (_CLOSING[:matched] + text).partition(_CLOSING)[2].strip(b"\n")
            ]
            banned = mask_of([*overrunning, *self.frontend.end_tokens], self.size)
            masks.append(self.everything & ~banned)
        return masks

    def encode(self, text: str) -> list[int]:
        tokenizer = self.frontend.need_tokenizer("a constraint")
        return tokenizer.encode(text, limit=len(text), templated=True)

    def mask(self, matcher: "LLMatcher") -> Mask:
        """A matcher that has failed would allow the end tokens, as if it had finished."""
        words = np.frombuffer(matcher.compute_bitmask(), np.uint32, mask_words(self.size))
        return np.zeros_like(words) if matcher.is_error() else words

    @cached_property
    def _tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        source = self.frontend.need_tokenizer("a constraint").as_json()
        ends = sorted(self.frontend.end_tokens)
        if not ends:
            raise CheckpointError("the checkpoint has no end token, which a constraint needs")
        try:
            return LLTokenizer(source, n_vocab=self.size, eos_token=ends)
        except ValueError as error:
            raise CheckpointError(
                f"llguidance cannot use this tokenizer: {first_line(error)}"
            ) from None

    def _compile(self, grammar: str, may_be_ambiguous: bool = False) -> "LLMatcher":
        """llguidance releases the GIL meanwhile."""
        from llguidance import LLMatcher, LLParserLimits

        self.load()
        most_items = _AMBIGUOUS_ROW_ITEMS if may_be_ambiguous else None
        limits = LLParserLimits(max_items_in_row=most_items, verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        # One step there and back finds a grammar that allows nothing, or cannot undo a draft.
        first = np.unpackbits(self.mask(matcher).view(np.uint8), bitorder="little").nonzero()[0]
        trial = matcher.deep_copy()
        for token in sorted(set(first[:64].tolist()) - self.frontend.end_tokens)[:1]:
            trial.consume_token(token)
            trial.rollback(1)
        if trial.is_error():
            raise InputError(failure_of(trial))
        return matcher


def failure_of(matcher: "LLMatcher") -> str:
    """llguidance's message, less its quotations from a grammar that the user did not write."""
    lines = matcher.get_error().partition("<state>")[0].splitlines()
    said = [line.strip() for line in lines if not re.match(r"\s*(\d+ \||\^|$)", line)]
    return re.sub(r"at \d+\(\d+\): (failed to compile JSON schema: )?", "", " ".join(said))[:400]
