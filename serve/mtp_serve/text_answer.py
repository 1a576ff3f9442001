"""The answer to `/v1/completions`."""

from collections import Counter
from itertools import accumulate

from mtp_jax import LLM
from mtp_serve import schema
from mtp_serve.answers import Answer, Json, Piece, likeliest, scored_prompt


class TextAnswer(Answer):
    prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    _body: schema.Completion

    def __init__(self, body: schema.Completion, model: str, llm: LLM) -> None:
        super().__init__(body, model)
        self._llm = llm
        self._offsets = Counter[int]()

    def _choice(self, piece: Piece) -> Json:
        echo = self._body.echo and piece.first
        top = self._body.logprobs
        return super()._choice(piece) | {
            "text": (piece.result.prompt or "") * echo + piece.text,
            "logprobs": None if top is None else self._logprobs(piece, top, echo),
            **self._of_prompt(piece),
        }

    def _logprobs(self, piece: Piece, top: int, echo: bool) -> Json:
        scored = (scored_prompt(piece.result) if echo else []) + piece.scored
        texts = [
            x[token].decoded_token if x else self._llm.detokenize([token]) for token, x in scored
        ]
        tokens = [
            self._spelled(token, text) for (token, _), text in zip(scored, texts, strict=True)
        ]
        offsets = list(accumulate(map(len, tokens), initial=self._offsets[piece.index]))
        self._offsets[piece.index] = offsets.pop()
        tops: list[Json | None] = []
        for chosen, entry in scored:
            found: Json = {}
            # Parts of characters are all spelled alike; the first of them stands.
            for token, x in likeliest(entry, top, chosen).items() if entry else ():
                found.setdefault(self._spelled(token, x.decoded_token), x.logprob)
            tops.append(found or None)
        return {
            "tokens": tokens,
            "token_logprobs": [entry[token].logprob if entry else None for token, entry in scored],
            "top_logprobs": tops,
            "text_offset": offsets,
        }
