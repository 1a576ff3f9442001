"""The body of `/v1/responses`, and the chat that it stands for. No response is ever stored."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, Discriminator, Field, Tag
from typing_extensions import TypedDict

from mtp_serve import schema
from mtp_serve.errors import ApiError
from mtp_serve.limits import MAX_MESSAGES, MAX_TOOLS
from mtp_serve.schema import Json, Many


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
