"""From the engine's outputs to OpenAI's objects.

A whole answer is built as a stream with one piece for each choice, so the two cannot differ.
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
Results = Sequence[RequestOutput | None]  # The latest for each prompt.


@dataclass(frozen=True)
class Piece:
    """What a choice has gained."""

    index: int
    result: RequestOutput
    out: CompletionOutput
    first: bool
    text: str
    start: int  # Its first new token.

    @property
    def scored(self) -> list[Scored]:
        scores = (self.out.logprobs or [])[self.start :]
        return list(zip(self.out.token_ids[self.start :], scores, strict=True))


class Answer:
    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: schema.Generation, model: str) -> None:
        self.id = f"{self.prefix}-{secrets.token_hex(16)}"
        self._body = body
        self._about = {"id": self.id, "created": int(time.time()), "model": model}
        self._sent: dict[int, CompletionOutput] = {}
        self._options = body.stream_options or schema.StreamOptions()

    def whole(self, results: Results) -> Json:
        pieces = list(self._pieces(results))
        return {
            **self._about,
            "object": self.whole_object,
            "choices": [self._choice(piece) for piece in pieces],
            "usage": self._usage(results),
            **self._of_request(pieces[0]),
        }

    def chunks(self, results: Results) -> Iterator[Json]:
        """What is new since the last call."""
        usage: Json = {}
        if self._options.include_usage and self._options.continuous_usage_stats:
            usage = {"usage": self._usage(results)}
        for piece in self._pieces(results):
            for parts in self._streamed(piece):
                yield {**self._about, "object": self.chunk_object, **parts, **usage}

    def last_chunks(self, results: Results) -> Iterator[Json]:
        if self._options.include_usage:
            usage = self._usage(results)
            yield {**self._about, "object": self.chunk_object, "choices": [], "usage": usage}

    def _choice(self, piece: Piece) -> Json:
        out = piece.out
        return {
            "index": piece.index,
            "finish_reason": out.finish_reason,
            "stop_reason": out.stop_reason,
            "token_ids": out.token_ids[piece.start :] if self._body.return_token_ids else None,
            "seed": out.seed,
        }

    def _streamed(self, piece: Piece) -> Iterator[Json]:
        yield {"choices": [self._choice(piece)]}

    def _of_request(self, piece: Piece) -> Json:
        return {}

    def _of_prompt(self, piece: Piece) -> Json:
        """Only a choice's first piece says anything of its prompt."""
        result = piece.result
        top = self._body.prompt_logprobs
        scores = None
        if piece.first and top is not None:
            scores = [
                {token: vars(x) for token, x in likeliest(entry, top, chosen).items()}
                if entry
                else None
                for chosen, entry in scored_prompt(result)
            ]
        ids = result.prompt_token_ids if piece.first and self._body.return_token_ids else None
        return {"prompt_token_ids": ids, "prompt_logprobs": scores}

    def _spelled(self, token: int, text: str | None) -> str:
        return (
            f"token_id:{token}" if text is None or self._body.return_tokens_as_token_ids else text
        )

    def _pieces(self, results: Results) -> Iterator[Piece]:
        for at, result in enumerate(results):
            if result is None:
                continue
            if error := next((out.error for out in result.outputs if out.error), None):
                raise ApiError(500, error)
            # Other samples may resume from the prefix cache while the first scores the prompt.
            if result.prompt_logprobs and not result.outputs[0].token_ids:
                continue
            for out in result.outputs:
                sent = self._sent.get(index := at * self._body.n + out.index)
                if out.token_ids and len(out.token_ids) != len(sent.token_ids if sent else ()):
                    self._sent[index] = out
                    out = self._shown(out)
                    text, start = (len(sent.text), len(sent.token_ids)) if sent else (0, 0)
                    yield Piece(index, result, out, sent is None, out.text[text:], start)

    def _shown(self, out: CompletionOutput) -> CompletionOutput:
        """With `max_tokens=0` the engine has made one token all the same."""
        if self._body.max_tokens != 0 or not isinstance(self._body, schema.Completion):
            return out
        empty: Json = {"text": "", "token_ids": [], "logprobs": [], "stop_reason": None}
        return replace(out, **empty, finish_reason="length")

    def _usage(self, results: Results) -> Json:
        begun = [result for result in results if result]
        read = sum(len(result.prompt_token_ids) for result in begun)
        made = sum(len(self._shown(out).token_ids) for result in begun for out in result.outputs)
        return {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": {"cached_tokens": sum(x.num_cached_tokens for x in begun)},
        }


def scored_prompt(result: RequestOutput) -> list[Scored]:
    return list(zip(result.prompt_token_ids, result.prompt_logprobs or [], strict=True))


def likeliest(entry: dict[int, Logprob], top: int, chosen: int | None = None) -> dict[int, Logprob]:
    """The `chosen` token, and then the `top` likeliest in order."""
    ranked = sorted((x for x in entry if entry[x].rank <= top), key=lambda x: entry[x].rank)
    return {token: entry[token] for token in [chosen, *ranked] if token is not None}
