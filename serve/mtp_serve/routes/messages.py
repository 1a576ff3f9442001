"""Anthropic's `/v1/messages`: its body, the chat that this stands for, and its answer."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from mtp_serve import schema
from mtp_serve.errors import ApiError
from mtp_serve.limits import MAX_MESSAGES, MAX_TOOLS
from mtp_serve.routes.answers import Delta
from mtp_serve.routes.chat import AnswerInParts, Part
from mtp_serve.schema import Json, Many

# Claude Code starts its system prompt with a block that is meant for Anthropic's servers. It
# differs in every request, so no prompt that held it would ever hit the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}

# For each kind of part, the type of its deltas and the field that holds their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Clients drop thinking that has none, and nothing here checks it.


@schema.WITH_OTHER_FIELDS
class _TextBlock(TypedDict):
    type: Literal["text"]
    text: str


@schema.WITH_OTHER_FIELDS
class _ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str


@schema.WITH_OTHER_FIELDS
class _ToolUse(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


@schema.WITH_OTHER_FIELDS
class _ToolResult(TypedDict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: NotRequired[str | Many[_TextBlock] | None]


_Block = Annotated[
    _TextBlock | _ThinkingBlock | _ToolUse | _ToolResult, Field(discriminator="type")
]


@schema.WITH_OTHER_FIELDS
class _Turn(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: str | Many[_Block]


@schema.WITH_OTHER_FIELDS
class _CustomTool(TypedDict):
    type: NotRequired[Literal["custom"] | None]
    name: str
    description: NotRequired[str]
    input_schema: Json
    input_examples: NotRequired[Many[Json]]
    strict: NotRequired[bool]


class _ToolChoice(BaseModel, strict=True, extra="forbid"):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(BaseModel, strict=True, extra="forbid"):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: schema.Count | None = None
    display: str | None = None  # The reasoning is returned whole.


class _Format(BaseModel, strict=True, extra="forbid"):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(BaseModel, strict=True, extra="forbid"):
    effort: schema.Effort | None = None
    format: _Format | None = None


class Messages(schema.Translated):
    messages: Annotated[Many[_Turn], Field(max_length=MAX_MESSAGES)]
    system: str | Many[_TextBlock] | None = None
    stop_sequences: schema.Stops | None = None
    tools: Annotated[Many[_CustomTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    context_management: dict[Literal["edits"], Many[Json]] | None = None

    def as_chat(self) -> schema.Chat:
        for edit in (self.context_management or {}).get("edits", ()):
            if edit.get("keep") != "all":
                raise ApiError(400, "context_management must keep all", "context_management")
        messages = [*_system_messages(self.system)]
        messages += [message for turn in self.messages for message in _chat_messages(turn)]
        choice = self.tool_choice or _ToolChoice(type="auto")
        config = self.output_config or _OutputConfig()
        form = config.format and {"schema": config.format.definition}
        variables = self.chat_template_kwargs or {}
        if self.thinking:
            variables = {"enable_thinking": self.thinking.type != "disabled", **variables}
        return self.chat_with(
            messages=messages,
            # A final message of the assistant's is the start of its answer.
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
            stop=self.stop_sequences,
            tools=self.tools and list(map(_chat_tool, self.tools)),
            tool_choice=_TOOL_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            thinking_token_budget=self.thinking and self.thinking.budget_tokens,
            chat_template_kwargs=variables,
            reasoning_effort=config.effort,
            response_format=form and {"type": "json_schema", "json_schema": form},
        )


def _system_messages(system: Any) -> Iterator[Json]:
    texts = [system] if isinstance(system, str) else [block["text"] for block in system or ()]
    if kept := [text for text in texts if text and not text.startswith(_BILLING_HEADER)]:
        yield {"role": "system", "content": "\n".join(kept)}


def _chat_messages(turn: Any) -> Iterator[Json]:
    """Each tool result is a message of its own in a chat."""
    role = turn["role"]
    if isinstance(turn["content"], str):
        yield {"role": role, "content": turn["content"]}
        return
    for are_results, run in groupby(turn["content"], lambda one: one["type"] == "tool_result"):
        if not are_results:
            yield _chat_message(role, list(run))
            continue
        for block in run:
            result = {"tool_call_id": block["tool_use_id"], "content": block.get("content")}
            yield {"role": "tool", **result}


def _chat_message(role: str, blocks: list[Json]) -> Json:
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    message: Json = {"role": role, "content": "\n".join(texts)}
    if role != "assistant" and len(texts) < len(blocks):
        raise ApiError(400, "only the assistant's messages hold thinking or tool_use", "messages")
    if thoughts := [block["thinking"] for block in blocks if block["type"] == "thinking"]:
        message["reasoning"] = "\n".join(thoughts)
    for block in blocks:
        if block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": block["input"]}
            call = {"id": block["id"], "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
    return message


def _chat_tool(tool: Any) -> Json:
    function = {key: value for key, value in tool.items() if key not in ("type", "input_schema")}
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}


class MessagesAnswer(AnswerInParts):
    prefix = "msg"

    def error_chunk(self, error: ApiError) -> Json:
        return error.anthropic_body

    def _begin(self, usage: Json) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([], usage)}

    def _open(self, part: Part) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": part.index, "content_block": _json(part)}

    def _grow(self, part: Part, text: str) -> Json:
        kind, field = _DELTAS[part.kind]
        return _delta(part, {"type": kind, field: text})

    def _close(self, part: Part) -> Iterator[Json]:
        if part.kind == "reasoning":
            yield _delta(part, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": part.index}

    def _final(self, delta: Delta, usage: Json) -> Json:
        output = delta.output
        stop = output.stop_reason if isinstance(output.stop_reason, str) else None
        if output.finish_reason == "length":
            reason = "max_tokens"
        elif self._waiting_calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if stop else "end_turn"
        message = self._message(list(map(_json, self._parts)), usage)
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


def _json(part: Part) -> Json:
    text = part.text
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    if part.kind == "content":
        return {"type": "text", "text": text}
    arguments = json.loads(text or "{}")
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}


def _delta(part: Part, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": delta}
