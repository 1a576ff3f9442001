"""The answer to `/v1/chat/completions`, on which those of the other conversational routes build."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from mtp_jax import LLM, Logprob, ReplyParser, ToolCall
from mtp_serve import schema
from mtp_serve.routes.answers import Answer, Delta, Json, Results, top_logprobs
from mtp_serve.tools import custom_input

Kind = Literal["reasoning", "content", "call"]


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
        is_older = self._body.has_older_calls
        if self._calls[delta.index] and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "function_call" if is_older else "tool_calls"
        if is_older and "tool_calls" in parts:
            parts["function_call"] = parts.pop("tool_calls")[0]["function"]
        for call in parts.get("tool_calls", ()):
            if self._body.toolbox.called(call["function"]["name"]).kind == "custom":
                function = call.pop("function")
                custom = {"name": function["name"], "input": custom_input(function["arguments"])}
                call |= {"type": "custom", "custom": custom}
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
            tools = None if body.calling["tool_choice"] == "none" else body.calling["tools"]
            self._parsers[index] = ReplyParser(delta.result.prompt, tools)
        output = delta.output
        reply = self._parsers[index].feed(output.text, last=output.finish_reason is not None)
        calls = []
        for call in reply.tool_calls:
            if body.calling["parallel_tool_calls"] or not self._calls[index]:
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


@dataclass
class Part:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # Of its text, or of a call's arguments.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class AnswerInParts(ChatAnswer, ABC):
    """What `/v1/responses` and `/v1/messages` share: a reply in parts, sent as named events.

    The parts are the reasoning, the text and then each tool call. Calls wait for the end, since
    text may come between them. A subclass writes the events, and a whole answer is what its stream
    would have added up to.
    """

    end_of_stream = ""
    can_say_aborted = False

    def __init__(self, body: schema.Chat, model: str, llm: LLM) -> None:
        super().__init__(body, model, llm)
        self._parts: list[Part] = []
        self._waiting_calls: list[Json] = []
        self._token_ids: list[int] = []
        self._scores: list[Json] = []  # Of every token so far, if the request asks for them.
        self._whole: Json = {}

    def whole(self, results: Results) -> Json:
        for _ in self.chunks(results):
            pass
        return self._whole

    def chunks(self, results: Results) -> Iterator[Json]:
        for delta in self._deltas(results):
            self._token_ids += delta.output.token_ids
            self._scores += self._logprobs(delta)["content"] if self._body.logprobs else []
            if delta.first:
                yield from self._begin(self._usage(results))
            message = self._message_parts(delta)
            self._waiting_calls += message.get("tool_calls", ())
            kinds: tuple[Kind, ...] = "reasoning", "content"
            for kind in filter(message.__contains__, kinds):
                if not self._parts or self._parts[-1].kind != kind:
                    yield from self._next_part(Part(len(self._parts), kind))
                yield from self._extend(message[kind])
            if delta.output.finish_reason:
                yield from self._finish(delta, self._usage(results))

    def _finish(self, delta: Delta, usage: Json) -> Iterator[Json]:
        for call in self._waiting_calls:
            function = call["function"]
            part = Part(len(self._parts), "call", call["id"], function["name"])
            yield from self._next_part(part)
            yield from self._extend(function["arguments"])
        if self._parts:
            yield from self._close(self._parts[-1])
        self._whole = self._final(delta, usage)
        yield from self._end(self._whole)

    def _next_part(self, part: Part) -> Iterator[Json]:
        if self._parts:
            yield from self._close(self._parts[-1])
        self._parts.append(part)
        yield from self._open(part)

    def _extend(self, text: str) -> Iterator[Json]:
        self._parts[-1].pieces.append(text)
        yield from self._grow(self._parts[-1], text)

    @abstractmethod
    def _begin(self, usage: Json) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def _grow(self, part: Part, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def _final(self, delta: Delta, usage: Json) -> Json:
        """The whole answer. `usage` is in the form of a chat's."""

    @abstractmethod
    def _end(self, whole: Json) -> Iterator[Json]: ...
