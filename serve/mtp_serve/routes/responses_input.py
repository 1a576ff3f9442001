"""The items of the Responses API's `input`, and the chat messages that they stand for."""

import json
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, Discriminator, Field, Tag
from typing_extensions import TypedDict

from mtp_serve import schema
from mtp_serve.errors import ApiError
from mtp_serve.schema import Json, Many
from mtp_serve.tools import Toolbox, as_result, custom_arguments, full_name

CALL_FIELDS = {
    "shell": "action",
    "local_shell": "action",
    "apply_patch": "operation",
    "tool_search": "arguments",
}
"""For each built-in tool that the client runs, the field of a call that holds its arguments."""
# What another server has done or announced earlier in the conversation. The model reads it as JSON.
_RECORDS = {
    *("web_search_call", "file_search_call", "code_interpreter_call", "program", "program_output"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    *("clock_call", "clock_call_output", "current_time_reminder", "reasoning_deadline"),
}
_TAGS = {
    **dict.fromkeys(_RECORDS, "record"),
    **{f"{kind}_call": "built_in_call" for kind in CALL_FIELDS},
    **{f"{kind}_call_output": "built_in_output" for kind in CALL_FIELDS},
    "custom_tool_call_output": "function_call_output",
    "tool_search_output": "additional_tools",
}


@schema.WITH_OTHER_FIELDS
class _Text(TypedDict):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


@schema.WITH_OTHER_FIELDS
class _Refusal(TypedDict):
    type: Literal["refusal"]
    refusal: str


_Content = str | Many[Annotated[_Text | _Refusal, Field(discriminator="type")]]


@schema.WITH_OTHER_FIELDS
class _Message(TypedDict):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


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
class _CustomCall(TypedDict):
    call_id: str
    name: str
    input: str


@schema.WITH_OTHER_FIELDS
class _CallOutput(TypedDict):
    output: _Content


@schema.WITH_OTHER_FIELDS
class _MoreTools(TypedDict):
    tools: Many[Json]


class TextOptions(BaseModel, strict=True, extra="forbid"):
    format: Json | None = None
    verbosity: schema.Verbosity | None = None


class ReasoningOptions(BaseModel, strict=True, extra="forbid"):
    effort: schema.Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    summary: str | None = None  # The reasoning is returned whole.
    generate_summary: str | None = None


_Entries = Many[dict[Literal["definition", "reference"], Json]]


class _ToolUpdate(BaseModel, strict=True, extra="forbid"):
    replace: _Entries | None = None
    add: _Entries | None = None
    remove: Many[Json] | None = None


class _Update(BaseModel, strict=True, extra="ignore"):
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    tools: _ToolUpdate | None = None


def _tag(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    kind = str(item.get("type") or ("message" if "role" in item else "item_reference"))
    return _TAGS.get(kind, kind)


Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_CustomCall, Tag("custom_tool_call")]
    | Annotated[_CallOutput, Tag("function_call_output")]
    | Annotated[Json, Tag("built_in_call")]
    | Annotated[Json, Tag("built_in_output")]
    | Annotated[_MoreTools, Tag("additional_tools")]
    | Annotated[_Update, Tag("configuration_update")]
    | Annotated[Json, Tag("record")],
    Discriminator(_tag),
    schema.AS_SENT,
]


class Transcript:
    """Reads items in order. Some of them change the tools, the effort or the answer's format."""

    def __init__(self, toolbox: Toolbox, effort: str | None, form: Json | None) -> None:
        self.messages: list[Json] = []
        self.effort = effort
        self.form = form
        self._toolbox = toolbox

    def add(self, item: Json) -> None:
        match _tag(item):
            case "message" if item["role"] != "assistant":
                self.messages.append({"role": item["role"], "content": item["content"]})
            case "message":
                self._turn(unless_it_has="content")["content"] = item["content"]
            case "reasoning":
                parts = item.get("content") or item.get("summary") or ()
                thoughts = "\n".join(part["text"] for part in parts)
                self.messages.append({"role": "assistant", "reasoning": thoughts})
            case "function_call":
                self._call(item, full_name(item["name"], item.get("namespace")), item["arguments"])
            case "custom_tool_call":
                name = full_name(item["name"], item.get("namespace"))
                self._call(item, name, custom_arguments(item["input"]))
            case "built_in_call":
                kind = item["type"].removesuffix("_call")
                if CALL_FIELDS[kind] not in item:
                    raise ApiError(400, f"a {kind}_call needs its {CALL_FIELDS[kind]}", "input")
                self._call(item, kind, item[CALL_FIELDS[kind]])
            case "function_call_output":
                self._result(item, item["output"])
            case "built_in_output":
                output = item.get("output") or item.get("status") or ""
                text = output if isinstance(output, str) else _as_json(output)
                self._result(item, as_result(text, has_failed=item.get("status") == "failed"))
            case "additional_tools":
                self._more_tools(item)
            case "configuration_update":
                self._update(_Update.model_validate(item))
            case _:
                self._note(_as_json({key: value for key, value in item.items() if key != "id"}))

    def _turn(self, unless_it_has: str | None = None) -> Json:
        """The reasoning, text and calls of one turn are separate items, and become one message."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or unless_it_has in last:
            self.messages.append({"role": "assistant"})
        return self.messages[-1]

    def _call(self, item: Json, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        self._turn().setdefault("tool_calls", []).append(call)

    def _result(self, item: Json, content: Any) -> None:
        answered = item.get("call_id") or item.get("id")
        self.messages.append({"role": "tool", "tool_call_id": answered, "content": content})

    def _note(self, text: str) -> None:
        if text:
            self.messages.append({"role": "system", "content": text})

    def _more_tools(self, item: Json) -> None:
        if item["type"] == "tool_search_output":
            self._result(item, self._toolbox.offer_late(item["tools"]) or "No tool was found.")
        elif all(message["role"] in ("system", "developer") for message in self.messages):
            self._toolbox.offer(item["tools"])
        else:
            self._note(self._toolbox.offer_late(item["tools"]))

    def _update(self, update: _Update) -> None:
        self.effort = (update.reasoning and update.reasoning.effort) or self.effort
        self.form = (update.text.format if update.text else None) or self.form
        changes = update.tools or _ToolUpdate()
        if changes.replace is not None:
            self._note(self._toolbox.withdraw(None))
        for reference in changes.remove or ():
            self._note(self._toolbox.withdraw(reference))
        for entry in (*(changes.replace or ()), *(changes.add or ())):
            if "definition" in entry:
                self._note(self._toolbox.offer_late([entry["definition"]]))
            else:
                self._note(self._toolbox.restore(entry.get("reference", {})))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
