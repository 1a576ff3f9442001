"""`/v1/responses`: its body, the chat that this stands for, and its answer, which is not stored."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, Discriminator, Field, Tag
from typing_extensions import TypedDict

from mtp_jax import LLM
from mtp_serve import schema
from mtp_serve.errors import ApiError
from mtp_serve.limits import MAX_MESSAGES, MAX_TOOLS
from mtp_serve.routes.answers import Delta
from mtp_serve.routes.chat import AnswerInParts, Part
from mtp_serve.schema import Json, Many
from mtp_serve.sending import encode

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}


@schema.WITH_OTHER_FIELDS
class _Text(TypedDict):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


@schema.WITH_OTHER_FIELDS
class _Message(TypedDict):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Many[_Text]


@schema.WITH_OTHER_FIELDS
class _Reasoning(TypedDict):
    content: NotRequired[Many[_Text] | None]
    summary: NotRequired[Many[_Text] | None]


@schema.WITH_OTHER_FIELDS
class _Call(TypedDict):
    call_id: str
    name: str
    arguments: str


@schema.WITH_OTHER_FIELDS
class _CallOutput(TypedDict):
    call_id: str
    output: str | Many[_Text]


@schema.WITH_OTHER_FIELDS
class _Function(TypedDict):
    type: Literal["function"]
    name: str
    parameters: NotRequired[Json | None]


def _kind(item: Any) -> str | None:
    return str(item.get("type") or "message") if isinstance(item, dict) else None


_Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_CallOutput, Tag("function_call_output")],
    Discriminator(_kind),
    schema.AS_SENT,
]


class _TextOptions(BaseModel, strict=True, extra="forbid"):
    format: Json | None = None
    verbosity: Literal["medium"] | None = None


class _ReasoningOptions(BaseModel, strict=True, extra="forbid"):
    effort: schema.Effort | None = None
    summary: str | None = None  # The reasoning is returned whole.


class Responses(schema.Translated):
    input: str | Annotated[Many[_Item], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: schema.Count | None = None
    tools: Annotated[Many[Annotated[_Function, schema.AS_SENT]], Field(max_length=MAX_TOOLS)] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions | None = None
    reasoning: _ReasoningOptions | None = None
    include: Many[Literal["reasoning.encrypted_content"]] | None = None
    previous_response_id: str | None = None

    def as_chat(self) -> schema.Chat:
        if self.previous_response_id is not None:
            raise ApiError(
                400,
                "this server stores no responses, so send the whole conversation as input",
                "previous_response_id",
            )
        given: Any = self.input
        messages = _messages(
            [{"role": "user", "content": given}] if isinstance(given, str) else given
        )
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        return self.chat_with(
            messages=messages,
            max_completion_tokens=self.max_output_tokens,
            tools=[_nested(tool, "function") for tool in self.tools] or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=_response_format(self.text.format if self.text else None),
            reasoning_effort=self.reasoning and self.reasoning.effort,
        )


def _messages(items: list[Json]) -> list[Json]:
    """The reasoning, text and calls of one turn come as separate items, and become one message."""
    messages: list[Json] = []
    for item in items:
        kind = _kind(item)
        if kind == "function_call_output":
            result = {"tool_call_id": item["call_id"], "content": item["output"]}
            messages.append({"role": "tool", **result})
            continue
        if kind == "message" and item["role"] != "assistant":
            messages.append({"role": item["role"], "content": item["content"]})
            continue
        turn = messages[-1] if messages else {}
        is_taken = kind == "reasoning" or (kind == "message" and "content" in turn)
        if turn.get("role") != "assistant" or is_taken:
            turn = {"role": "assistant"}
            messages.append(turn)
        if kind == "message":
            turn["content"] = item["content"]
        elif kind == "reasoning":
            parts = item.get("content") or item.get("summary") or ()
            turn["reasoning"] = "\n".join(part["text"] for part in parts)
        else:
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(call)
    return messages


def _response_format(given: Json | None) -> Json | None:
    return _nested(given, "json_schema") if given and given.get("type") == "json_schema" else given


def _nested(flat: Any, kind: str) -> Json:
    """A chat has under the name of a type what this API has beside it."""
    inner = {key: value for key, value in flat.items() if key != "type" and value is not None}
    return {"type": kind, kind: inner}


def _repeated(asked: Responses, name: str) -> Any:
    """Python reads `NaN`, `Infinity` and `1e999` as numbers, which no reply could hold."""
    value = getattr(asked, name)
    try:
        encode(value)
    except ValueError:
        raise ApiError(400, f"{name} holds a number that is not finite", name) from None
    return value


class ResponsesAnswer(AnswerInParts):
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

    def _open(self, part: Part) -> Iterator[Json]:
        item = self._item(part, is_done=False)
        yield self._event("response.output_item.added", output_index=part.index, item=item)
        if part.kind != "call":
            yield self._about(part, "content_part.added", part=_content(part))

    def _grow(self, part: Part, text: str) -> Json:
        return self._about(part, f"{_EVENTS[part.kind]}.delta", delta=text)

    def _close(self, part: Part) -> Iterator[Json]:
        done = f"{_EVENTS[part.kind]}.done"
        if part.kind == "call":
            yield self._about(part, done, name=part.name, arguments=part.text)
        else:
            yield self._about(part, done, text=part.text)
            yield self._about(part, "content_part.done", part=_content(part))
        item = self._item(part, is_done=True)
        yield self._event("response.output_item.done", output_index=part.index, item=item)

    def _final(self, delta: Delta, usage: Json) -> Json:
        is_cut = delta.output.finish_reason == "length"
        cached = {**usage["prompt_tokens_details"], "cache_write_tokens": 0}
        return self._response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(part, is_done=True) for part in self._parts],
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
        if not any(part.kind == "reasoning" for part in self._parts):
            return 0
        return bisect_left(
            range(len(ids)), True, key=lambda end: "</think>" in self._llm.detokenize(ids[:end])
        )

    def _item(self, part: Part, *, is_done: bool) -> Json:
        item = {"id": self._item_id(part), "status": "completed" if is_done else "in_progress"}
        if part.kind == "call":
            call = {"call_id": part.call_id, "name": part.name, "arguments": part.text}
            return {"type": "function_call", **item, **call}
        content = [_content(part)] if is_done else []
        if part.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self.id[-32:]}{part.index}"

    def _about(self, part: Part, name: str, /, **fields: object) -> Json:
        fields |= {"item_id": self._item_id(part), "output_index": part.index}
        if part.kind != "call":
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(f"response.{name}", **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence), **fields}


def _content(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": []}
