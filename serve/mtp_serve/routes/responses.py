"""`/v1/responses`: its body, the chat that this stands for, and its answer, which is not stored."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field

from mtp_jax import LLM
from mtp_serve import schema
from mtp_serve.errors import ApiError
from mtp_serve.limits import MAX_MESSAGES
from mtp_serve.routes.answers import Delta
from mtp_serve.routes.chat import AnswerInParts, Part
from mtp_serve.routes.responses_input import (
    CALL_FIELDS,
    Item,
    ReasoningOptions,
    TextOptions,
    Transcript,
)
from mtp_serve.schema import Json, Many
from mtp_serve.sending import encode
from mtp_serve.tools import Toolbox, custom_input

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
# By the kind of a part, or of the tool that it calls. Calls of built-in tools come only whole.
_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}
_KEEPS_REASONING = {"current_turn": False, "all_turns": True}


class Responses(schema.Translated):
    input: str | Annotated[Many[Item], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: schema.Count | None = None
    tools: schema.Tools = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Many[str] = []  # noqa: RUF012  All but one concern what no answer here has.
    top_logprobs: schema.TopCount = 0
    stream_options: schema.StreamOptions | None = None
    truncation: Literal["auto", "disabled"] = "disabled"  # Either way, a long prompt is refused.

    def as_chat(self) -> schema.Chat:
        toolbox = Toolbox(self.tools)
        transcript = Transcript(toolbox, self.reasoning.effort, self.text.format)
        if self.instructions:
            transcript.add({"role": "system", "content": self.instructions})
        given: Any = self.input
        for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
            transcript.add(item)
        variables = self.chat_template_kwargs or {}
        if (keeps := _KEEPS_REASONING.get(self.reasoning.context or "")) is not None:
            variables = {"preserve_thinking": keeps, **variables}
        return self.chat_with(
            toolbox,
            messages=transcript.messages,
            max_completion_tokens=self.max_output_tokens,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=_response_format(transcript.form),
            reasoning_effort=transcript.effort,
            verbosity=self.text.verbosity,
            chat_template_kwargs=variables,
            logprobs=bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            top_logprobs=self.top_logprobs,
        )


def _response_format(given: Json | None) -> Json | None:
    """A chat has under `json_schema` what this API has beside the type."""
    if not given or given.get("type") != "json_schema":
        return given
    return {"type": "json_schema", "json_schema": given}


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
        self._num_scores_sent = 0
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
        if self._events_of(part):
            yield self._added(part)
        if part.kind != "call":
            yield self._about(part, "content_part.added", part=self._content(part, []))

    def _grow(self, part: Part, text: str) -> Iterator[Json]:
        fields: Json = {"delta": custom_input(text) if self._kind(part) == "custom" else text}
        if part.kind == "content":
            fields["logprobs"] = self._scores[self._num_scores_sent :]
            self._num_scores_sent = len(self._scores)
        events = self._events_of(part)
        yield self._about(part, f"{events}.delta", **fields) if events else self._added(part)

    def _close(self, part: Part) -> Iterator[Json]:
        done = f"{self._events_of(part)}.done"
        item = self._item(part, is_done=True)
        if part.kind != "call":
            scores = {"logprobs": self._scores} if part.kind == "content" else {}
            yield self._about(part, done, text=part.text, **scores)
            yield self._about(part, "content_part.done", part=item["content"][0])
        elif self._events_of(part):
            called = {key: item[key] for key in ("name", "arguments", "input") if key in item}
            yield self._about(part, done, **called)
        yield self._event("response.output_item.done", output_index=part.index, item=item)

    def _added(self, part: Part) -> Json:
        item = self._item(part, is_done=False)
        return self._event("response.output_item.added", output_index=part.index, item=item)

    def _kind(self, part: Part) -> str:
        return self._body.toolbox.called(part.name).kind if part.kind == "call" else part.kind

    def _events_of(self, part: Part) -> str | None:
        return (
            None
            if self._kind(part) in CALL_FIELDS
            else _EVENTS.get(self._kind(part), _EVENTS["function"])
        )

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
            return {**self._call(part), **item, "call_id": part.call_id}
        content = [self._content(part, self._scores)] if is_done else []
        if part.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _call(self, part: Part) -> Json:
        """The call in the form that goes with the client's own definition of the tool."""
        tool = self._body.toolbox.called(part.name)
        if tool.kind in CALL_FIELDS:
            arguments = json.loads(part.text)
            if tool.kind == "local_shell":
                arguments = {"env": {}, **arguments, "type": "exec"}
            runs = {"execution": "client"} if tool.kind == "tool_search" else {}
            return {"type": f"{tool.kind}_call", CALL_FIELDS[tool.kind]: arguments, **runs}
        named = {"name": tool.name, **({"namespace": tool.namespace} if tool.namespace else {})}
        if tool.kind == "custom":
            return {"type": "custom_tool_call", **named, "input": custom_input(part.text)}
        return {"type": "function_call", **named, "arguments": part.text}

    def _content(self, part: Part, scores: list[Json]) -> Json:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": part.text}
        scored = {"logprobs": scores} if self._body.logprobs else {}
        return {"type": "output_text", "text": part.text, "annotations": [], **scored}

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self.id[-32:]}{part.index}"

    def _about(self, part: Part, name: str, /, **fields: object) -> Json:
        fields |= {"item_id": self._item_id(part), "output_index": part.index}
        if part.kind != "call":
            fields["content_index"] = 0
        return self._event(f"response.{name}", **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence), **fields}
