"""A checkpoint's tokens as llguidance sees them, and the grammars that are compiled for them."""

import codecs
import threading
from collections import OrderedDict
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mtp_jax.constraints.grammars import GrammarRequest, failure_of, new_matcher
from mtp_jax.constraints.trial import Outline, tried
from mtp_jax.errors import CheckpointError, InputError, first_line
from mtp_jax.sampling.masks import Mask, mask_of, mask_words
from mtp_jax.text.frontend import Frontend
from mtp_jax.text.reply import THINK_END

if TYPE_CHECKING:
    from llguidance import LLMatcher

_CACHED_GRAMMARS = 128
_CACHED_BYTES = 1 << 30
_CLOSING = THINK_END.encode()


class Vocabulary:
    """Any thread may use it. Nothing is loaded until a request has a constraint."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.size = frontend.vocab_size
        # From the least recently used on, each with the memory that it took to compile.
        self._matchers: OrderedDict[str, tuple[LLMatcher, int]] = OrderedDict()
        self._caching = threading.Lock()
        self._loading = threading.Lock()

    def load(self) -> None:
        """Do now what the first constraint would do, which takes seconds for a large tokenizer."""
        with self._loading:
            _ = self.reasoning_masks, self._outline, self._continuations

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

    def continuing(self, begun: bytes) -> list[int]:
        """The tokens that add to a character which has been `begun`, and add nothing after it."""
        found = []
        for token, text in self._continuations if begun else ():
            with suppress(UnicodeDecodeError):
                codecs.utf_8_decode(begun + text, "strict", False)
                found.append(token)
        return found

    @cached_property
    def _continuations(self) -> list[tuple[int, bytes]]:
        inner = bytes(range(0x80, 0xC0))
        return [
            pair for pair in enumerate(self.token_bytes) if pair[1] and not pair[1].strip(inner)
        ]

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

    @cached_property
    def _outline(self) -> Outline:
        tokens = list(enumerate(self.token_bytes))
        special = {token: text for token, text in tokens if self._tokenizer.is_special_token(token)}
        single = [pair for pair in tokens if len(pair[1]) == 1 and pair[0] not in special]
        end_token = min(self.frontend.end_tokens)
        return Outline(self.size, tuple(single), tuple(special.items()), end_token)

    def matcher(self, request: GrammarRequest) -> "LLMatcher":
        """A grammar's matcher at its start. It is shared, so copy it before you advance it."""
        key = repr(request)
        with self._caching:
            if key in self._matchers:
                self._matchers.move_to_end(key)
                return self._matchers[key][0]
        self.load()
        grammar, peak_bytes = tried(request, self._outline)
        matcher = self._compile(grammar, request)
        with self._caching:
            kept = self._matchers
            kept[key] = matcher, peak_bytes
            while len(kept) > _CACHED_GRAMMARS or sum(x for _, x in kept.values()) > _CACHED_BYTES:
                kept.popitem(last=False)
        return matcher

    def _compile(self, grammar: str, request: GrammarRequest) -> "LLMatcher":
        matcher = new_matcher(self._tokenizer, grammar, request)
        # One step there and back finds a grammar that allows nothing, or cannot undo a draft.
        first = np.unpackbits(self.mask(matcher).view(np.uint8), bitorder="little").nonzero()[0]
        trial = matcher.deep_copy()
        for token in sorted(set(first[:64].tolist()) - self.frontend.end_tokens)[:1]:
            trial.consume_token(token)
            trial.rollback(1)
        if trial.is_error():
            raise InputError(failure_of(trial))
        return matcher
