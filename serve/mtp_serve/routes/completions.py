"""The answer to `/v1/completions`."""

import codecs
from collections import deque
from dataclasses import dataclass, field

from mtp_jax import LLM, Logprob
from mtp_serve import schema
from mtp_serve.routes.answers import Answer, Delta, Json, Scored, scored_prompt, top_logprobs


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


@dataclass
class _Progress:
    """A token is held back with its text, since a stop string may yet cut that off."""

    offsets: TextOffsets
    characters: int  # Those that have been sent.
    held: deque[tuple[Scored, int]] = field(default_factory=deque)


class TextAnswer(Answer):
    prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    _body: schema.Completion

    def __init__(self, body: schema.Completion, model: str, llm: LLM) -> None:
        super().__init__(body, model)
        self._llm = llm
        self._progress: dict[int, _Progress] = {}  # By choice.
        self._bytes: dict[tuple[int, bool], bytes] = {}

    def _choice(self, delta: Delta) -> Json:
        prompt = (delta.result.prompt or "") if self._body.echo and delta.first else ""
        top = self._body.logprobs
        return super()._choice(delta) | {
            "text": prompt + delta.output.text,
            "logprobs": None if top is None else self._logprobs(self._placed(delta, prompt), top),
            **self._prompt_fields(delta),
        }

    def _placed(self, delta: Delta, prompt: str) -> list[tuple[Scored, int]]:
        """The tokens to report with this delta, each with its offset in the choice's text."""
        placed = []
        if delta.first:
            self._progress[delta.index] = _Progress(TextOffsets(len(prompt)), len(prompt))
            offsets = TextOffsets()
            for scored in scored_prompt(delta.result) if self._body.echo else ():
                offset = offsets.add(self._bytes_in_text(scored, skip_special=False))
                placed.append((scored, min(offset, len(prompt))))
        progress = self._progress[delta.index]
        progress.characters += len(delta.output.text)
        skip_special = self._body.skip_special_tokens is not False
        for scored in delta.scored:
            offset = progress.offsets.add(self._bytes_in_text(scored, skip_special))
            progress.held.append((scored, offset))
        is_last = delta.output.finish_reason is not None
        while progress.held and (is_last or progress.held[0][1] <= progress.characters):
            scored, offset = progress.held.popleft()
            placed.append((scored, min(offset, progress.characters)))
        return placed

    def _bytes_in_text(self, scored: Scored, skip_special: bool) -> bytes:
        token, scores = scored
        if scores and scores[token].decoded_token is None:  # There is no tokenizer.
            return b""
        if (token, skip_special) not in self._bytes:
            is_shown = self._llm.detokenize([token], skip_special_tokens=skip_special)
            self._bytes[token, skip_special] = self._llm.token_bytes(token) if is_shown else b""
        return self._bytes[token, skip_special]

    def _logprobs(self, placed: list[tuple[Scored, int]], top: int) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for (token, scores), offset in placed:
            decoded = scores[token].decoded_token if scores else self._llm.detokenize([token])
            columns["tokens"].append(self._token_text(token, decoded))
            columns["token_logprobs"].append(scores[token].logprob if scores else None)
            columns["top_logprobs"].append(self._by_text(scores, top, token) if scores else None)
            columns["text_offset"].append(offset)
        return columns

    def _by_text(self, scores: dict[int, Logprob], top: int, chosen: int) -> dict[str, float]:
        """Tokens that are parts of characters all decode alike, so only the first is kept."""
        by_text: dict[str, float] = {}
        for token, score in top_logprobs(scores, top, chosen).items():
            by_text.setdefault(self._token_text(token, score.decoded_token), score.logprob)
        return by_text
