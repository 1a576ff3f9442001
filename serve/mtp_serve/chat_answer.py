"""The answer to `/v1/chat/completions`."""

import hashlib
from collections import Counter
from collections.abc import Iterator

from mtp_jax import LLM, Logprob, ReplyParser, ToolCall
from mtp_serve import schema
from mtp_serve.answers import Answer, Json, Piece, likeliest


class ChatAnswer(Answer):
    prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: schema.Chat

    def __init__(self, body: schema.Chat, model: str, llm: LLM) -> None:
        super().__init__(body, model)
        self._llm = llm
        self._calls = Counter[int]()
        self._parsers: dict[int, ReplyParser] = {}

    def _of_request(self, piece: Piece) -> Json:
        return self._of_prompt(piece)

    def _streamed(self, piece: Piece) -> Iterator[Json]:
        if piece.first:
            role = {"role": "assistant", "content": ""}
            opening = {"index": piece.index, "delta": role, "logprobs": None, "finish_reason": None}
            yield {"choices": [opening | {"seed": piece.out.seed}], **self._of_prompt(piece)}
        yield from super()._streamed(piece)

    def _choice(self, piece: Piece) -> Json:
        body = self._body
        choice = super()._choice(piece)
        gained = self._gained(piece)
        if self._calls[piece.index] and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"
        choice["logprobs"] = self._logprobs(piece) if body.logprobs else None
        if body.stream:
            return choice | {"delta": gained or {"content": ""}}
        blank = {"role": "assistant", "content": None if gained else "", "reasoning": None}
        return choice | {"message": blank | gained}

    def _gained(self, piece: Piece) -> Json:
        body = self._body
        index = piece.index
        if piece.first:
            tools = body.tools if body.tool_choice == "auto" else None
            self._parsers[index] = ReplyParser(piece.result.prompt, tools)
        reply = self._parsers[index].feed(piece.text, last=piece.out.finish_reason is not None)
        calls = []
        for call in reply.tool_calls:
            if body.parallel_tool_calls or not self._calls[index]:
                calls.append(self._call(piece, call, self._calls[index]))
                self._calls[index] += 1
        reasoning = reply.reasoning if body.include_reasoning else ""
        parts = {"content": reply.content, "reasoning": reasoning, "tool_calls": calls}
        return {name: part for name, part in parts.items() if part}

    def _call(self, piece: Piece, call: ToolCall, position: int) -> Json:
        """Its id differs from turn to turn, and is the same when a seeded request is repeated."""
        identity = repr((piece.result.prompt, piece.out.seed, position)).encode()
        return {
            **({"index": position} if self._body.stream else {}),
            "id": f"call_{hashlib.sha256(identity).hexdigest()[:24]}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

    def _logprobs(self, piece: Piece) -> Json:
        def describe_kernels(token: int, score: Logprob) -> Json:
            return {
                "token": self._spelled(token, score.decoded_token),
                "logprob": score.logprob,
                "bytes": list(self._llm.token_bytes(token)),
            }

        top = self._body.top_logprobs
        return {
            "content": [
                describe_kernels(token, entry[token])
                | {
                    "top_logprobs": [describe_kernels(*x) for x in likeliest(entry, top).items()][
                        :top
                    ]
                }
                for token, entry in piece.scored
                if entry
            ]
        }
