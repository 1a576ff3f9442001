"""A sequence's text, built a token at a time and cut at a stop string."""

from collections.abc import Sequence

from mtp_jax.text.tokenizer import Tokenizer


class TextStream:
    """An incremental detokenizer that watches for stop strings.

    `text` only ever grows, because the characters that might begin a stop string are held back.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], *, keep_stop: bool, skip_special: bool
    ) -> None:
        self.stop: str | None = None  # The stop string that ended the text.
        self._tokenizer = tokenizer
        self._stops = stops
        self._keep_stop = keep_stop
        self._skip_special = skip_special
        self._decode_next = tokenizer.stream(skip_special=skip_special)
        self._held = 0 if keep_stop else max(map(len, stops), default=1) - 1
        self._ids: list[int] = []
        self._decoded = ""
        self._may_stop = False

    @property
    def text(self) -> str:
        return self._decoded[: max(len(self._decoded) - self._held, 0)]

    def add(self, token: int, *, may_stop: bool) -> None:
        """Decode one more token. Stop strings are looked for only if `may_stop`."""
        self._ids.append(token)
        self._may_stop = may_stop
        self._extend(self._decode_next(token) or "")

    def close(self) -> None:
        """Release what was held back, and the bytes of an unfinished character as U+FFFD."""
        if self.stop is None:
            whole = self._tokenizer.decode(self._ids, skip_special=self._skip_special)
            self._extend(whole[len(self._decoded) :])
        self._held = 0

    def _extend(self, more: str) -> None:
        old_length = len(self._decoded)
        self._decoded += more
        if not self._may_stop:
            return
        matches = []
        for stop in self._stops:
            start = self._decoded.find(stop, max(old_length - len(stop) + 1, 0))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if matches:
            end, start, self.stop = min(matches)  # The one that ends first.
            self._decoded = self._decoded[: end if self._keep_stop else start]
