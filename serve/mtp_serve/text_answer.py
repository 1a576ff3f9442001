"""The answer to `/v1/completions`."""

from collections import Counter

from mtp_jax import LLM, Logprob
from mtp_serve import schema
from mtp_serve.answers import Answer, Delta, Json, scored_prompt, top_logprobs


class TextAnswer(Answer):
    prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    _body: schema.Completion

    def __init__(self, body: schema.Completion, model: str, llm: LLM) -> None:
        super().__init__(body, model)
        self._llm = llm
        self._offsets = Counter[int]()  # For each choice, the `text_offset` of its next token.

    def _choice(self, delta: Delta) -> Json:
        echo = self._body.echo and delta.first
        prompt = (delta.result.prompt or "") if echo else ""
        top = self._body.logprobs
        return super()._choice(delta) | {
            "text": prompt + delta.output.text,
            "logprobs": None if top is None else self._logprobs(delta, top, echo),
            **self._prompt_fields(delta),
        }

    def _logprobs(self, delta: Delta, top: int, echo: bool) -> Json:
        scored = scored_prompt(delta.result) + delta.scored if echo else delta.scored
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, scores in scored:
            decoded = scores[token].decoded_token if scores else self._llm.detokenize([token])
            text = self._token_text(token, decoded)
            columns["tokens"].append(text)
            columns["token_logprobs"].append(scores[token].logprob if scores else None)
            columns["top_logprobs"].append(self._by_text(scores, top, token) if scores else None)
            columns["text_offset"].append(self._offsets[delta.index])
            self._offsets[delta.index] += len(text)
        return columns

    def _by_text(self, scores: dict[int, Logprob], top: int, chosen: int) -> dict[str, float]:
        """Tokens that are parts of characters all decode alike, so only the first is kept."""
        by_text: dict[str, float] = {}
        for token, score in top_logprobs(scores, top, chosen).items():
            by_text.setdefault(self._token_text(token, score.decoded_token), score.logprob)
        return by_text
