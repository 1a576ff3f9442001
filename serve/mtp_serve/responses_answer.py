"""The answer to `/v1/responses`."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import count
from typing import Any

from mtp_jax import LLM
from mtp_serve import schema
from mtp_serve.answers import Delta, Json
from mtp_serve.block_answer import Block, BlockAnswer
from mtp_serve.encoding import encode
from mtp_serve.errors import ApiError
from mtp_serve.responses_body import Responses

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}


def _repeated(asked: Responses, name: str) -> Any:
    """Python reads `NaN`, `Infinity` and `1e999` as numbers, which no reply could hold."""
    value = getattr(asked, name)
    try:
        encode(value)
    except ValueError:
        raise ApiError(400, f"{name} holds a number that is not finite", name) from None
    return value


class ResponsesAnswer(BlockAnswer):
    prefix = "resp"

    def __init__(self, asked: Responses, chat: schema.Chat, model: str, llm: LLM) -> None:
        super().__init__(chat, model, llm)
        self._sequence = count()
        repeated = "instructions", "max_output_tokens", "temperature", "top_p", "tools"
        self._response = {
            "id": self.id,
            "object": "response",
            "created_at": self._header["created"],
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "parallel_tool_calls": asked.parallel_tool_calls,
            **{name: _repeated(asked, name) for name in (*repeated, "tool_choice")},
        }

    def error_chunk(self, error: ApiError) -> Json:
        """Some clients look for the message at the top, and OpenAI's own under `error`."""
        code = "invalid_prompt" if error.status < 500 else "server_error"
        return self._event(
            "error", code=code, message=error.message, param=error.param, **error.body
        )

    def _begin(self, usage: Json) -> Iterator[Json]:
        yield self._event("response.created", response=self._response)
        yield self._event("response.in_progress", response=self._response)

    def _open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, is_done=False)
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=_part(block))

    def _grow(self, block: Block, text: str) -> Json:
        return self._about(block, f"{_EVENTS[block.kind]}.delta", delta=text)

    def _close(self, block: Block) -> Iterator[Json]:
        done = f"{_EVENTS[block.kind]}.done"
        if block.kind == "call":
            yield self._about(block, done, name=block.name, arguments=block.text)
        else:
            yield self._about(block, done, text=block.text)
            yield self._about(block, "content_part.done", part=_part(block))
        item = self._item(block, is_done=True)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _final(self, delta: Delta, usage: Json) -> Json:
        is_cut = delta.output.finish_reason == "length"
        cached = {**usage["prompt_tokens_details"], "cache_write_tokens": 0}
        return self._response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, is_done=True) for block in self._blocks],
            "seed": delta.output.seed,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": cached,
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
                "total_tokens": usage["total_tokens"],
            },
        }

    def _end(self, whole: Json) -> Iterator[Json]:
        yield self._event(f"response.{whole['status']}", response=whole)

    def _reasoning_tokens(self) -> int:
        """Those up to the one that closes the reasoning."""
        ids = self._token_ids
        if not any(block.kind == "reasoning" for block in self._blocks):
            return 0
        return bisect_left(
            range(len(ids)), True, key=lambda end: "</think>" in self._llm.detokenize(ids[:end])
        )

    def _item(self, block: Block, *, is_done: bool) -> Json:
        item = {"id": self._item_id(block), "status": "completed" if is_done else "in_progress"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        content = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id[-32:]}{block.index}"

    def _about(self, block: Block, name: str, /, **fields: object) -> Json:
        fields |= {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(f"response.{name}", **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence), **fields}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
