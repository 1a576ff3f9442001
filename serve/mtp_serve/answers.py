"""Turns the engine's outputs into OpenAI's objects. This is the part that both routes share.

A whole answer is built like a stream that has one delta for each choice, so the two cannot differ.
"""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mtp_jax import CompletionOutput, Logprob, RequestOutput
from mtp_serve import schema
from mtp_serve.errors import ApiError

Json = dict[str, Any]
Scored = tuple[int, dict[int, Logprob] | None]
"""A token, and the log-probabilities at its position. The first token of a prompt has none."""
Results = Sequence[RequestOutput | None]
"""The latest result for each prompt of a request, or None if it has none yet."""


@dataclass(frozen=True)
class Delta:
    """What one choice has gained since it was last sent."""

    index: int  # Of the choice.
    result: RequestOutput
    output: CompletionOutput  # All of the choice so far.
    first: bool
    text: str
    start: int  # The index of the first new token.

    @property
    def scored(self) -> list[Scored]:
        scores = (self.output.logprobs or [])[self.start :]
        return list(zip(self.output.token_ids[self.start :], scores, strict=True))


class Answer:
    """The answer to one request. It remembers how much of each choice has been sent."""

    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: schema.Generation, model: str) -> None:
        self.id = f"{self.prefix}-{secrets.token_hex(16)}"
        self._body = body
        self._header = {"id": self.id, "created": int(time.time()), "model": model}
        self._sent: dict[int, CompletionOutput] = {}
        self._stream_options = body.stream_options or schema.StreamOptions()

    def whole(self, results: Results) -> Json:
        """The body of a response that is not streamed."""
        deltas = list(self._deltas(results))
        return {
            **self._header,
            "object": self.whole_object,
            "choices": [self._choice(delta) for delta in deltas],
            "usage": self._usage(results),
            **self._top_level_fields(deltas[0]),
        }

    def chunks(self, results: Results) -> Iterator[Json]:
        """The chunks of a stream for what is new since the last call."""
        usage: Json = {}
        if self._stream_options.include_usage and self._stream_options.continuous_usage_stats:
            usage = {"usage": self._usage(results)}
        for delta in self._deltas(results):
            for fields in self._chunk_fields(delta):
                yield {**self._header, "object": self.chunk_object, **fields, **usage}

    def last_chunks(self, results: Results) -> Iterator[Json]:
        """The chunk that ends a stream with its usage, if that was asked for."""
        if self._stream_options.include_usage:
            usage = self._usage(results)
            yield {**self._header, "object": self.chunk_object, "choices": [], "usage": usage}

    def _choice(self, delta: Delta) -> Json:
        output = delta.output
        return {
            "index": delta.index,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "token_ids": output.token_ids[delta.start :] if self._body.return_token_ids else None,
            "seed": output.seed,
        }

    def _chunk_fields(self, delta: Delta) -> Iterator[Json]:
        """The fields of each chunk that carries a delta."""
        yield {"choices": [self._choice(delta)]}

    def _top_level_fields(self, delta: Delta) -> Json:
        """The fields that a route adds beside the choices of a whole answer."""
        return {}

    def _prompt_fields(self, delta: Delta) -> Json:
        """The prompt's ids and log-probabilities. They are null after a choice's first delta."""
        fields: Json = {"prompt_token_ids": None, "prompt_logprobs": None}
        top = self._body.prompt_logprobs
        if delta.first and self._body.return_token_ids:
            fields["prompt_token_ids"] = delta.result.prompt_token_ids
        if delta.first and top is not None:
            fields["prompt_logprobs"] = [
                _as_json(top_logprobs(scores, top, token)) if scores else None
                for token, scores in scored_prompt(delta.result)
            ]
        return fields

    def _token_text(self, token: int, text: str | None) -> str:
        if text is None or self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return text

    def _deltas(self, results: Results) -> Iterator[Delta]:
        for prompt_index, result in enumerate(results):
            if result is None:
                continue
            for output in result.outputs:
                if output.error:
                    raise ApiError(500, output.error)
            # The first sample scores the prompt. Others may resume from the prefix cache and get
            # ahead of it, so they wait until the scores that their first delta holds are complete.
            if result.prompt_logprobs and not result.outputs[0].token_ids:
                continue
            for output in result.outputs:
                index = prompt_index * self._body.n + output.index
                sent = self._sent.get(index)
                sent_tokens = len(sent.token_ids) if sent else 0
                sent_characters = len(sent.text) if sent else 0
                if len(output.token_ids) > sent_tokens:
                    self._sent[index] = output
                    visible = self._visible(output)
                    text = visible.text[sent_characters:]
                    yield Delta(index, result, visible, sent is None, text, sent_tokens)

    def _visible(self, output: CompletionOutput) -> CompletionOutput:
        """Hide the one token that the engine generates even for `max_tokens=0`."""
        if self._body.max_tokens != 0 or not isinstance(self._body, schema.Completion):
            return output
        return replace(
            output, text="", token_ids=[], logprobs=[], stop_reason=None, finish_reason="length"
        )

    def _usage(self, results: Results) -> Json:
        prompt_tokens = 0
        completion_tokens = 0
        cached_tokens = 0
        for result in filter(None, results):
            prompt_tokens += len(result.prompt_token_ids)
            completion_tokens += sum(len(self._visible(one).token_ids) for one in result.outputs)
            cached_tokens += result.num_cached_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


def scored_prompt(result: RequestOutput) -> list[Scored]:
    return list(zip(result.prompt_token_ids, result.prompt_logprobs or [], strict=True))


def top_logprobs(
    scores: dict[int, Logprob], top: int, chosen: int | None = None
) -> dict[int, Logprob]:
    """The entry of the `chosen` token, and then those of the `top` most likely, in order."""
    ranked = [token for token, score in scores.items() if score.rank <= top]
    ranked.sort(key=lambda token: scores[token].rank)
    return {token: scores[token] for token in [chosen, *ranked] if token is not None}


def _as_json(scores: dict[int, Logprob]) -> dict[int, Json]:
    return {token: vars(score) for token, score in scores.items()}
