"""The answer to `/v1/chat/completions`."""

import hashlib
from collections import Counter
from collections.abc import Iterator

from mtp_jax import LLM, Logprob, ReplyParser, ToolCall
from mtp_serve import schema
from mtp_serve.answers import Answer, Delta, Json, top_logprobs


class ChatAnswer(Answer):
    prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: schema.Chat

    def __init__(self, body: schema.Chat, model: str, llm: LLM) -> None:
        super().__init__(body, model)
        self._llm = llm
        self._calls = Counter[int]()  # For each choice, the number of tool calls so far.
        self._parsers: dict[int, ReplyParser] = {}

    def _top_level_fields(self, delta: Delta) -> Json:
        return self._prompt_fields(delta)

    def _chunk_fields(self, delta: Delta) -> Iterator[Json]:
        if delta.first:
            opening = {
                "index": delta.index,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
                "seed": delta.output.seed,
            }
            yield {"choices": [opening], **self._prompt_fields(delta)}
        yield from super()._chunk_fields(delta)

    def _choice(self, delta: Delta) -> Json:
        choice = super()._choice(delta)
        parts = self._message_parts(delta)
        if self._calls[delta.index] and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"
        choice["logprobs"] = self._logprobs(delta) if self._body.logprobs else None
        if self._body.stream:
            return choice | {"delta": parts or {"content": ""}}
        blank = {"role": "assistant", "content": None if parts else "", "reasoning": None}
        return choice | {"message": blank | parts}

    def _message_parts(self, delta: Delta) -> Json:
        """Parse a delta's text into content, reasoning and tool calls. Empty parts are left out."""
        body = self._body
        index = delta.index
        if delta.first:
            tools = None if body.tool_choice == "none" else body.tools
            self._parsers[index] = ReplyParser(delta.result.prompt, tools)
        output = delta.output
        reply = self._parsers[index].feed(output.text, last=output.finish_reason is not None)
        calls = []
        for call in reply.tool_calls:
            if body.parallel_tool_calls or not self._calls[index]:
                calls.append(self._tool_call(delta, call, self._calls[index]))
                self._calls[index] += 1
        reasoning = reply.reasoning if body.include_reasoning else ""
        parts = {"content": reply.content, "reasoning": reasoning, "tool_calls": calls}
        return {name: part for name, part in parts.items() if part}

    def _tool_call(self, delta: Delta, call: ToolCall, position: int) -> Json:
        """A call's id differs between turns, but is the same if a seeded request is repeated."""
        identity = repr((delta.result.prompt, delta.output.seed, position)).encode()
        fields: Json = {"index": position} if self._body.stream else {}
        return fields | {
            "id": f"call_{hashlib.sha256(identity).hexdigest()[:24]}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

    def _logprobs(self, delta: Delta) -> Json:
        count = self._body.top_logprobs
        content = []
        for chosen, scores in delta.scored:
            if scores:
                best = list(top_logprobs(scores, count).items())[:count]  # Ranks may be tied.
                entry = self._logprob(chosen, scores[chosen])
                entry["top_logprobs"] = [self._logprob(token, score) for token, score in best]
                content.append(entry)
        return {"content": content}

    def _logprob(self, token: int, score: Logprob) -> Json:
        return {
            "token": self._token_text(token, score.decoded_token),
            "logprob": score.logprob,
            "bytes": list(self._llm.token_bytes(token)),
        }
