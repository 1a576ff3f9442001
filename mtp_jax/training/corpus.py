"""Examples on disk, packed into rows of one length, of which a few are held out."""

import hashlib
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from mtp_jax.errors import InputError
from mtp_jax.training.examples import Example

_HELD_OUT_SHARE = 0.1
_HELD_OUT_ROWS = 24  # At most.
_OPEN_ROWS = 16


@dataclass(frozen=True, slots=True)
class Span:
    key: bytes  # A digest of its prompt, or else of its text.
    start: int
    length: int
    given: int


class Corpus:
    """Answers to one prompt are all held out, or none is."""

    def __init__(self, examples: Iterable[Example], length: int) -> None:
        spans = []
        digest = hashlib.sha256()
        start = 0
        with tempfile.TemporaryFile() as file:
            for x in examples:
                tokens = np.array(x.tokens, "<i4")
                file.write(tokens.tobytes())
                digest.update(b"%d %d %s" % (len(tokens), x.given, tokens.tobytes()))
                key = hashlib.sha256(tokens[: x.given or None].tobytes()).digest()[:8]
                spans.append(Span(key, start, len(tokens), x.given))
                start += len(tokens)
            if len({span.key for span in spans}) < 2:
                raise InputError(
                    "training needs at least two different examples, one to be held out, each "
                    "with two tokens after its prompt within --max-length"
                )
            file.flush()
            self._tokens = np.memmap(file, "<i4", "r")
        self.length = length
        self.tokens = start
        self.digest = digest.hexdigest()
        self.examples = len(spans)
        spans.sort(key=lambda span: span.key)
        wanted = min(start * _HELD_OUT_SHARE, _HELD_OUT_ROWS * length)
        count = 0
        for key, group in groupby(spans, lambda span: span.key):
            if wanted <= 0 or key == spans[-1].key:
                break
            sizes = [span.length for span in group]
            wanted = wanted - sum(sizes)
            count = count + len(sizes)
        self.held_out = self._packed(spans[:count])[:_HELD_OUT_ROWS]
        self.training = self._packed(spans[count:])

    def examples_of(self, row: Iterable[Span]) -> list[Example]:
        return [Example(self._tokens[x.start : x.start + x.length].tolist(), x.given) for x in row]

    def _packed(self, spans: list[Span]) -> list[list[Span]]:
        """Each goes to the first of the latest rows that has room."""
        rows: list[list[Span]] = []
        room: list[int] = []
        for span in spans:
            recent = range(max(len(rows) - _OPEN_ROWS, 0), len(rows))
            at = next((at for at in recent if room[at] >= span.length), len(rows))
            if at == len(rows):
                rows.append([])
                room.append(self.length)
            rows[at].append(span)
            room[at] -= span.length
        return rows
