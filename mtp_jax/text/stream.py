"""A sequence's text, built a token at a time and cut at a stop string."""

from collections.abc import Sequence

from mtp_jax.text.tokenizer import Tokenizer


class TextStream:
    """`text` only ever grows: what might turn out to begin a stop string is held back."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], *, keep_stop: bool, skip_special: bool
    ) -> None:
        self.stop: str | None = None  # The stop string that ended the text.
        self._tokenizer = tokenizer
        self._stops = stops
        self._keep_stop = keep_stop
        self._skip_special = skip_special
        self._next = tokenizer.stream(skip_special=skip_special)
        self._held = 0 if keep_stop else max(map(len, stops), default=1) - 1
        self._ids: list[int] = []
        self._decoded = ""
        self._may_stop = False

    @property
    def text(self) -> str:
        return self._decoded[: max(len(self._decoded) - self._held, 0)]

    def add(self, token: int, *, may_stop: bool) -> None:
        self._ids.append(token)
        self._may_stop = may_stop
        self._extend(self._next(token) or "")

    def close(self) -> None:
        """Release what was held back, and the bytes of an unfinished character as U+FFFD."""
        if self.stop is None:
            whole = self._tokenizer.decode(self._ids, skip_special=self._skip_special)
            self._extend(whole[len(self._decoded) :])
        self._held = 0

    def _extend(self, more: str) -> None:
        old = len(self._decoded)
        self._decoded += more
        found = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if self._may_stop
            and (start := self._decoded.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if found:
            end, start, self.stop = min(found)
            self._decoded = self._decoded[: end if self._keep_stop else start]
