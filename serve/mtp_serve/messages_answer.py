"""The answer to `/v1/messages`."""

import json
from collections.abc import Iterator

from mtp_serve.answers import Delta, Json
from mtp_serve.block_answer import Block, BlockAnswer
from mtp_serve.errors import ApiError

# For each kind of block, the type of its deltas and the field that holds their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Clients drop thinking that has none, and nothing here checks it.


class MessagesAnswer(BlockAnswer):
    prefix = "msg"

    def error_chunk(self, error: ApiError) -> Json:
        return error.anthropic_body

    def _begin(self, usage: Json) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([], usage)}

    def _open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _json(block)}

    def _grow(self, block: Block, text: str) -> Json:
        kind, field = _DELTAS[block.kind]
        return _delta(block, {"type": kind, field: text})

    def _close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def _final(self, delta: Delta, usage: Json) -> Json:
        output = delta.output
        stop = output.stop_reason if isinstance(output.stop_reason, str) else None
        if output.finish_reason == "length":
            reason = "max_tokens"
        elif self._waiting_calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if stop else "end_turn"
        message = self._message(list(map(_json, self._blocks)), usage)
        return message | {"stop_reason": reason, "stop_sequence": stop}

    def _end(self, whole: Json) -> Iterator[Json]:
        ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": ending, "usage": whole["usage"]}
        yield {"type": "message_stop"}

    def _message(self, content: list[Json], usage: Json) -> Json:
        """In this API, the input's tokens do not include those from the cache."""
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._header["model"],
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": usage["prompt_tokens"] - cached,
                "cache_read_input_tokens": cached,
                "cache_creation_input_tokens": 0,
                "output_tokens": usage["completion_tokens"],
            },
        }


def _json(block: Block) -> Json:
    text = block.text
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    if block.kind == "content":
        return {"type": "text", "text": text}
    arguments = json.loads(text or "{}")
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
