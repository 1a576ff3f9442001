"""Turns a sequence's next tokens into the text that they add."""

from collections.abc import Callable, Sequence

_PARTIAL = "\ufffd"  # What the bytes of an unfinished character decode to.


class TokenTexts(dict[int, str]):
    """The text of each token by itself, which is decoded when it is first looked up."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode

    def __missing__(self, token: int) -> str:
        return self.setdefault(token, self._decode([token]))


class Detokenizer:
    """`step` is the library's stream, which gives a token's text, or None within a character.

    It takes several times as long as a look-up. A byte-level token does not depend on the one
    before it unless they share a character, so such a vocabulary also has `texts`.
    """

    def __init__(self, step: Callable[[int], str | None], texts: TokenTexts | None) -> None:
        self._step = step
        self._texts = texts
        self._is_within_character = False

    def extend(self, tokens: list[int]) -> str:
        if self._texts is not None and not self._is_within_character:
            text = "".join(map(self._texts.__getitem__, tokens))
            if _PARTIAL not in text:
                return text
        pieces = []
        for token in tokens:
            piece = self._step(token)
            self._is_within_character = not piece
            pieces.append(piece or "")
        return "".join(pieces)
