"""Turns a sequence's next tokens into the text that they add, in a time that does not grow."""

import codecs
from collections.abc import Callable, Sequence
from typing import TypeVar

_PARTIAL = "\ufffd"  # What the bytes of an unfinished character decode to.
T = TypeVar("T")


class ByToken(dict[int, T]):
    """Something about each token by itself, which is worked out when it is first looked up."""

    def __init__(self, compute: Callable[[int], T]) -> None:
        self._compute = compute

    def __missing__(self, token: int) -> T:
        return self.setdefault(token, self._compute(token))


class ByteDetokenizer:
    """For a byte-level vocabulary, such as Qwen's.

    Like the library's stream, it holds text back until a token ends with a valid character. Unlike
    that, it does not decode what it holds again for every token.
    """

    def __init__(self, token_bytes: ByToken[bytes]) -> None:
        self._token_bytes = token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held: list[str] = []

    def extend(self, tokens: Sequence[int]) -> str:
        released: list[str] = []
        for token in tokens:
            piece = self._decoder.decode(self._token_bytes[token])
            self._held.append(piece)
            if piece and piece[-1] != _PARTIAL and not self._decoder.getstate()[0]:
                released += self._held
                self._held.clear()
        return "".join(released)

    def rest(self) -> str:
        """What has been held back, with an unfinished character as U+FFFD."""
        return "".join(self._held) + self._decoder.decode(b"", final=True)


class LibraryDetokenizer:
    """For any other vocabulary. `step` gives a token's text, or None within a character."""

    def __init__(
        self, step: Callable[[int], str | None], decode: Callable[[Sequence[int]], str]
    ) -> None:
        self._step = step
        self._decode = decode
        self._ids: list[int] = []
        self._length = 0

    def extend(self, tokens: Sequence[int]) -> str:
        text = "".join(self._step(token) or "" for token in tokens)
        self._ids += tokens
        self._length += len(text)
        return text

    def rest(self) -> str:
        return self._decode(self._ids)[self._length :]


Detokenizer = ByteDetokenizer | LibraryDetokenizer
