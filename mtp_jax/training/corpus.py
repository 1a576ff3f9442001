"""Keeps the examples on disk, packs them into rows of one length, and holds a few rows out."""

import hashlib
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from mtp_jax.errors import InputError
from mtp_jax.training.examples import Example

_HELD_OUT_FRACTION = 0.1
_MAX_HELD_OUT_ROWS = 24
_OPEN_ROWS = 16  # Packing looks for room in only this many of the latest rows.


@dataclass(frozen=True, slots=True)
class Span:
    """Where an example lies in the corpus's file of tokens."""

    key: bytes  # A digest of its prompt, or of all its tokens if it has no prompt.
    start: int
    length: int
    prompt_length: int


class Corpus:
    """`training` and `held_out` list rows of at most `length` tokens, each as a list of spans.

    The answers to one prompt are either all held out or all trained on. Work folders store
    `digest`, so its definition must not change.
    """

    def __init__(self, examples: Iterable[Example], length: int) -> None:
        spans = []
        digest = hashlib.sha256()
        start = 0
        with tempfile.TemporaryFile() as file:
            for example in examples:
                tokens = np.array(example.tokens, "<i4")
                file.write(tokens.tobytes())
                digest.update(b"%d %d %s" % (len(tokens), example.prompt_length, tokens.tobytes()))
                prompt = tokens[: example.prompt_length] if example.prompt_length else tokens
                key = hashlib.sha256(prompt.tobytes()).digest()[:8]
                spans.append(Span(key, start, len(tokens), example.prompt_length))
                start += len(tokens)
            if len({span.key for span in spans}) < 2:
                raise InputError(
                    "training needs at least two different examples, one to be held out, each "
                    "with two tokens after its prompt within --max-length"
                )
            file.flush()
            self._tokens = np.memmap(file, "<i4", "r")
        self.length = length
        self.num_tokens = start
        self.num_examples = len(spans)
        self.digest = digest.hexdigest()
        spans.sort(key=lambda span: span.key)  # The keys are hashes, so this also shuffles.
        count = self._count_held_out(spans)
        self.held_out = self._pack(spans[:count])[:_MAX_HELD_OUT_ROWS]
        self.training = self._pack(spans[count:])

    def examples_of(self, row: Iterable[Span]) -> list[Example]:
        return [
            Example(
                self._tokens[span.start : span.start + span.length].tolist(), span.prompt_length
            )
            for span in row
        ]

    def _count_held_out(self, spans: list[Span]) -> int:
        """Return how many of the first spans to hold out. The last prompt is always trained on."""
        tokens_wanted = min(self.num_tokens * _HELD_OUT_FRACTION, _MAX_HELD_OUT_ROWS * self.length)
        count = 0
        for key, group in groupby(spans, lambda span: span.key):
            if tokens_wanted <= 0 or key == spans[-1].key:
                break
            lengths = [span.length for span in group]
            tokens_wanted -= sum(lengths)
            count += len(lengths)
        return count

    def _pack(self, spans: list[Span]) -> list[list[Span]]:
        """Put each span into the first open row that has room for it, or else into a new row."""
        rows: list[list[Span]] = []
        room: list[int] = []
        for span in spans:
            open_rows = range(max(len(rows) - _OPEN_ROWS, 0), len(rows))
            index = next((at for at in open_rows if room[at] >= span.length), len(rows))
            if index == len(rows):
                rows.append([])
                room.append(self.length)
            rows[index].append(span)
            room[index] -= span.length
        return rows
