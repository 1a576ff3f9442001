"""Where each token of a completion starts in its text."""

import codecs


class TextOffsets:
    """Follows a text through its tokens' bytes. Tokens that share a character share an offset."""

    def __init__(self, start: int = 0) -> None:
        self._length = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: bytes) -> int:
        """Return the index of the character that holds the token's first byte."""
        self._length += len(self._decoder.decode(token[:1]))
        is_unfinished = bool(self._decoder.getstate()[0])
        offset = self._length if is_unfinished or not token else self._length - 1
        self._length += len(self._decoder.decode(token[1:]))
        return offset
