"""Turns the engine's outputs into the API's objects. This is the part that all routes share.

A whole answer is built like a stream that has one delta for each choice, so the two cannot differ.
"""

import base64
import io
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtp_jax import CompletionOutput, Logprob, RequestOutput
from mtp_serve import schema
from mtp_serve.errors import ApiError

Json = dict[str, Any]
Scored = tuple[int, dict[int, Logprob] | None]
"""A token, and the log-probabilities at its position. The first token of a prompt has none."""
Results = Sequence[RequestOutput | None]
"""For each prompt of a request, the output that has yet to be sent, or None until it has any."""
_SIZE_OF_AN_ENDING = 512  # It may parse or repeat the whole text.


@dataclass(frozen=True)
class Delta:
    """What one choice has gained since it was last sent."""

    index: int  # Of the choice.
    result: RequestOutput
    output: CompletionOutput
    first: bool

    @property
    def scored(self) -> list[Scored]:
        return list(zip(self.output.token_ids, self.output.logprobs or [], strict=True))


class Answer:
    """The answer to one request. It remembers which choices have begun, and counts tokens."""

    prefix: str
    whole_object: str
    chunk_object: str
    end_of_stream = "data: [DONE]\n\n"
    can_say_aborted = True  # Otherwise an answer that was cut short would pass for a whole one.

    def __init__(self, body: schema.Generation, model: str) -> None:
        self.id = f"{self.prefix}-{secrets.token_hex(16)}"
        self._body = body
        self._header = {"id": self.id, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        self._completion_tokens = 0
        self._stream_options = body.stream_options or schema.StreamOptions()

    def size(self, results: Results) -> int:
        """Roughly how many tokens and log-probabilities it takes to write these results."""
        size = 0
        for index, result, output in self._choices(results):
            size += _entries(output.token_ids, output.logprobs)
            if index not in self._begun:  # Its first chunk may repeat the prompt.
                size += _entries(result.prompt_token_ids, result.prompt_logprobs)
            if output.finish_reason:
                size += _SIZE_OF_AN_ENDING
            if output.routed_experts is not None:
                size += len(output.routed_experts)
        return size

    def error_chunk(self, error: ApiError) -> Json:
        """The chunk that ends a stream which has failed."""
        return error.body

    def whole(self, results: Results) -> Json:
        """The body of a response that is not streamed."""
        deltas = self._deltas(results)
        return {
            **self._header,
            "object": self.whole_object,
            "choices": [self._choice(delta) for delta in deltas],
            "usage": self._usage(results),
            **self._top_level_fields(deltas[0]),
        }

    def chunks(self, results: Results) -> Iterator[Json]:
        """The chunks of a stream for what is new since the last call."""
        deltas = self._deltas(results)
        usage: Json = {}
        if self._stream_options.include_usage and self._stream_options.continuous_usage_stats:
            usage = {"usage": self._usage(results)}
        for delta in deltas:
            for fields in self._chunk_fields(delta):
                yield {**self._header, "object": self.chunk_object, **fields, **usage}

    def last_chunks(self, results: Results) -> Iterator[Json]:
        """The chunk that ends a stream with its usage, if that was asked for."""
        if self._stream_options.include_usage:
            usage = self._usage(results)
            yield {**self._header, "object": self.chunk_object, "choices": [], "usage": usage}

    def _choice(self, delta: Delta) -> Json:
        output = delta.output
        routes = output.routed_experts
        return {
            "index": delta.index,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "token_ids": output.token_ids if self._body.return_token_ids else None,
            "seed": output.seed,
            **({} if routes is None else {"routed_experts": _as_npy(routes)}),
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

    def _choices(self, results: Results) -> Iterator[tuple[int, RequestOutput, CompletionOutput]]:
        for prompt_index, result in enumerate(results):
            if result:
                for output in result.outputs:
                    yield prompt_index * self._body.n + output.index, result, output

    def _deltas(self, results: Results) -> list[Delta]:
        deltas = []
        for index, result, output in self._choices(results):
            if output.error:
                raise ApiError(400 if output.stop_reason == "constraint" else 500, output.error)
            if output.finish_reason == "abort" and not self.can_say_aborted:
                raise ApiError(503, "the request was aborted, as the server was paused")
            visible = self._visible(output)
            deltas.append(Delta(index, result, visible, first=index not in self._begun))
            self._begun.add(index)
            self._completion_tokens += len(visible.token_ids)
        return deltas

    def _visible(self, output: CompletionOutput) -> CompletionOutput:
        """Hide the one token that the engine generates even for `max_tokens=0`."""
        if self._body.max_tokens != 0 or not isinstance(self._body, schema.Completion):
            return output
        return replace(
            output, text="", token_ids=[], logprobs=[], stop_reason=None, finish_reason="length"
        )

    def _usage(self, results: Results) -> Json:
        prompt_tokens = 0
        cached_tokens = 0
        for result in filter(None, results):
            prompt_tokens += len(result.prompt_token_ids)
            cached_tokens += result.num_cached_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


def _as_npy(array: np.ndarray) -> str:
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getbuffer()).decode()


def _entries(tokens: list[int], logprobs: Sequence[dict[int, Logprob] | None] | None) -> int:
    """A token alone is far less work than a log-probability."""
    if logprobs and logprobs[-1]:
        return len(tokens) * len(logprobs[-1])
    return len(tokens) // 16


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
