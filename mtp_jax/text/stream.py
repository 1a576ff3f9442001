"""A sequence's text, built a token at a time and cut at a stop string."""

from collections.abc import Sequence

from mtp_jax.text.tokenizer import Tokenizer


class TextStream:
    """An incremental detokenizer that watches for stop strings.

    The text only ever grows, because the characters that might begin a stop string are held back.
    Adding a token takes the same time however long the text is.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], *, keep_stop: bool, skip_special: bool
    ) -> None:
        self.stop: str | None = None  # The stop string that ended the text.
        self.pieces: list[str] = []  # They add up to the text.
        self._stops = stops
        self._keep_stop = keep_stop
        self._detokenizer = tokenizer.detokenizer(skip_special=skip_special)
        self._overlap = max(map(len, stops), default=1) - 1
        self._recent = ""  # The last `_overlap` characters, held back unless `keep_stop`.
        self._may_stop = False
        self._text = ""
        self._num_joined = 0  # The pieces that `_text` holds.

    @property
    def text(self) -> str:
        self._text += "".join(self.pieces[self._num_joined :])
        self._num_joined = len(self.pieces)
        return self._text

    def add(self, token: int, *, may_stop: bool) -> None:
        """Decode one more token. Stop strings are looked for only if `may_stop`."""
        self._may_stop = may_stop
        self.extend([token])

    def extend(self, tokens: list[int]) -> None:
        """Decode several tokens. Where there are stop strings, use `add` to stop at the first."""
        self._take(self._detokenizer.extend(tokens))

    def close(self) -> None:
        """Release what was held back, and the bytes of an unfinished character as U+FFFD."""
        if self.stop is None:
            self._take(self._detokenizer.rest())
        if not self._keep_stop:
            self.pieces.append(self._recent)
        self._recent = ""

    def _take(self, more: str) -> None:
        if not self._stops:
            self.pieces.append(more)
            return
        window = self._recent + more
        released = len(self._recent) if self._keep_stop else 0
        if matches := self._matches(window):
            end, start, self.stop = min(matches)  # The one that ends first.
            self.pieces.append(window[released : end if self._keep_stop else start])
            self._recent = ""
            return
        settled = max(len(window) - self._overlap, 0)
        self.pieces.append(more if self._keep_stop else window[:settled])
        self._recent = window[settled:]

    def _matches(self, window: str) -> list[tuple[int, int, str]]:
        """The end and the start of each stop string that ends in the window's new characters."""
        matches = []
        for stop in self._stops if self._may_stop else ():
            start = window.find(stop, max(len(self._recent) - len(stop) + 1, 0))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        return matches
