"""Anthropic's `/v1/messages`: its body, the chat that this stands for, and its answer."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from mtp_serve import schema
from mtp_serve.errors import ApiError
from mtp_serve.limits import MAX_MESSAGES
from mtp_serve.routes.answers import Delta
from mtp_serve.routes.chat import AnswerInParts, Part
from mtp_serve.routes.messages_input import TextBlock, Transcript, Turn, as_definition
from mtp_serve.schema import Json, Many
from mtp_serve.tools import Toolbox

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


class _ToolChoice(BaseModel, strict=True, extra="forbid"):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(BaseModel, strict=True, extra="forbid"):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: schema.Count | None = None
    display: str | None = None  # The reasoning is returned whole.
    block_binding: Json | None = None  # No signature is checked.


class _Format(BaseModel, strict=True, extra="forbid"):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(BaseModel, strict=True, extra="forbid"):
    effort: schema.Effort | None = None
    format: _Format | None = None


class Messages(schema.Translated):
    messages: Annotated[Many[Turn], Field(max_length=MAX_MESSAGES)]
    system: str | Many[TextBlock] | None = None
    stop_sequences: schema.Stops | None = None
    tools: schema.Tools = []  # noqa: RUF012
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    context_management: dict[Literal["edits"], Many[Json]] | None = None

    def as_chat(self) -> schema.Chat:
        toolbox = Toolbox(map(as_definition, self.tools))
        config = self.output_config or _OutputConfig()
        transcript = Transcript(self.messages, toolbox, config.effort)
        messages = [*_system_messages(self.system), *transcript.messages]
        for edit in (self.context_management or {}).get("edits", ()):
            _clear_thinking(messages, edit)
        choice = self.tool_choice or _ToolChoice(type="auto")
        form = config.format and {"schema": config.format.definition}
        variables = self.chat_template_kwargs or {}
        if self.thinking:
            thinks = self.thinking.type in ("enabled", "adaptive")
            variables = {"enable_thinking": thinks, **variables}
        return self.chat_with(
            toolbox,
            messages=messages,
            # A final message of the assistant's is the start of its answer.
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
            stop=self.stop_sequences,
            tool_choice=_TOOL_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            thinking_token_budget=self.thinking and self.thinking.budget_tokens,
            chat_template_kwargs=variables,
            reasoning_effort=transcript.effort,
            response_format=form and {"type": "json_schema", "json_schema": form},
        )


def _system_messages(system: Any) -> Iterator[Json]:
    texts = [system] if isinstance(system, str) else [block["text"] for block in system or ()]
    if kept := [text for text in texts if text and not text.startswith(_BILLING_HEADER)]:
        yield {"role": "system", "content": "\n".join(kept)}


def _clear_thinking(messages: list[Json], edit: Json) -> None:
    """Apply an edit that keeps the reasoning of only the latest turns, by default of one."""
    keep = edit.get("keep") or {"value": 1}
    if keep in ("all", {"type": "all"}):
        return
    turns = keep.get("value") if isinstance(keep, dict) else None
    kind = str(edit.get("type"))
    if not kind.startswith("clear_thinking") or type(turns) is not int or turns < 1:
        cause = f"context_management can only keep some turns of thinking, and cannot do {kind:.60}"
        raise ApiError(400, cause, "context_management")
    for message in reversed(messages):
        if turns <= 0:
            message.pop("reasoning", None)
        turns -= message["role"] == "user"


class MessagesAnswer(AnswerInParts):
    prefix = "msg"

    def error_chunk(self, error: ApiError) -> Json:
        return error.anthropic_body

    def _begin(self, usage: Json) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([], usage)}

    def _open(self, part: Part) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": part.index, "content_block": _json(part)}

    def _grow(self, part: Part, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[part.kind]
        yield _delta(part, {"type": kind, field: text})

    def _close(self, part: Part) -> Iterator[Json]:
        if part.kind == "reasoning":
            yield _delta(part, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": part.index}

    def _final(self, delta: Delta, usage: Json) -> Json:
        output = delta.output
        stop = output.stop_reason if isinstance(output.stop_reason, str) else None
        if output.finish_reason == "length":
            is_full = usage["total_tokens"] >= self._llm.max_model_len
            is_early = usage["completion_tokens"] != self._body.max_tokens
            reason = "model_context_window_exceeded" if is_full and is_early else "max_tokens"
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
