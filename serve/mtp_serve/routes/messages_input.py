"""The turns and blocks of Anthropic's Messages API, and the chat messages that they stand for."""

import json
from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Discriminator, Field, Tag
from typing_extensions import TypedDict

from mtp_serve import schema
from mtp_serve.errors import ApiError
from mtp_serve.schema import Json, Many
from mtp_serve.tools import Toolbox, as_result, full_name

# What another server's own tools have done earlier in the conversation is read as JSON.
_HOSTED = "advisor", "bash_code_execution", "code_execution", "text_editor_code_execution"
_HOSTED_RESULTS = [f"{x}_tool_result" for x in (*_HOSTED, "tool_search", "web_fetch", "web_search")]
_TAGS = {
    **dict.fromkeys(("server_tool_use", "mcp_tool_use"), "tool_use"),
    "mcp_tool_result": "tool_result",
    **dict.fromkeys(_HOSTED_RESULTS, "hosted_result"),
    **dict.fromkeys(("mcp_tool_listing", "browser_state"), "record"),
    **dict.fromkeys(("tool_addition", "tool_removal"), "tool_change"),
    # Only Anthropic's servers can read the first, and the second says which model took over.
    **dict.fromkeys(("redacted_thinking", "fallback"), "nothing"),
}


@schema.WITH_OTHER_FIELDS
class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


@schema.WITH_OTHER_FIELDS
class _PlainSource(TypedDict):
    type: Literal["text"]
    data: str


@schema.WITH_OTHER_FIELDS
class _BlockSource(TypedDict):
    type: Literal["content"]
    content: str | Many[TextBlock]


@schema.WITH_OTHER_FIELDS
class _Document(TypedDict):
    source: Annotated[_PlainSource | _BlockSource, Field(discriminator="type")]
    title: NotRequired[str | None]
    context: NotRequired[str | None]


@schema.WITH_OTHER_FIELDS
class _SearchResult(TypedDict):
    source: str
    title: str
    content: Many[TextBlock]


@schema.WITH_OTHER_FIELDS
class _ToolReference(TypedDict):
    tool_name: str


@schema.WITH_OTHER_FIELDS
class _Thinking(TypedDict):
    thinking: str


@schema.WITH_OTHER_FIELDS
class _ToolUse(TypedDict):
    id: str
    name: str
    input: Json


@schema.WITH_OTHER_FIELDS
class _ToolChange(TypedDict):
    type: Literal["tool_addition", "tool_removal"]
    tool: Json


@schema.WITH_OTHER_FIELDS
class _Compaction(TypedDict):
    content: NotRequired[str | None]
    tool_changes: NotRequired[Many[_ToolChange] | None]


def _tag(block: Any) -> str | None:
    kind = str(block.get("type")) if isinstance(block, dict) else None
    return _TAGS.get(kind or "", kind)


_Readable = (
    Annotated[TextBlock, Tag("text")]
    | Annotated[_Document, Tag("document")]
    | Annotated[_SearchResult, Tag("search_result")]
    | Annotated[_ToolReference, Tag("tool_reference")]
    | Annotated[Json, Tag("record")]
)


@schema.WITH_OTHER_FIELDS
class _ToolResult(TypedDict):
    tool_use_id: str
    content: NotRequired[str | Many[Annotated[_Readable, Discriminator(_tag)]] | None]
    is_error: NotRequired[bool | None]


_Block = Annotated[
    _Readable
    | Annotated[_Thinking, Tag("thinking")]
    | Annotated[_ToolUse, Tag("tool_use")]
    | Annotated[_ToolResult, Tag("tool_result")]
    | Annotated[_ToolChange, Tag("tool_change")]
    | Annotated[_Compaction, Tag("compaction")]
    | Annotated[Json, Tag("hosted_result")]
    | Annotated[Json, Tag("nothing")],
    Discriminator(_tag),
    schema.AS_SENT,
]


@schema.WITH_OTHER_FIELDS
class Turn(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: NotRequired[str | Many[_Block]]
    clear_at: NotRequired[Literal["next_user_message", "never"] | None]
    output_config: NotRequired[dict[Literal["effort"], schema.Effort | None] | None]


def as_definition(tool: Any) -> Any:
    """One of this API's tools, as the Responses API would define it."""
    if not isinstance(tool, dict) or tool.get("type") not in (None, "custom"):
        return tool
    if not isinstance(tool.get("input_schema"), dict):
        raise ApiError(400, f"the tool {tool.get('name')!r:.60} needs an input_schema", "tools")
    known = "name", "description", "input_examples", "strict", "allowed_callers", "defer_loading"
    return {key: tool[key] for key in known if key in tool} | {"parameters": tool["input_schema"]}


class Transcript:
    """Reads turns in order. Some of them change the tools or the effort."""

    def __init__(self, turns: list[Any], toolbox: Toolbox, effort: str | None) -> None:
        self.messages: list[Json] = []
        self.effort = effort
        self._toolbox = toolbox
        asked = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)
        for index, turn in enumerate(turns):
            self.effort = (turn.get("output_config") or {}).get("effort") or self.effort
            if "content" not in turn and turn["role"] != "system":
                raise ApiError(400, f"messages[{index}] has no content", "messages")
            if turn.get("clear_at") != "next_user_message" or index > asked:
                self._add(turn["role"], turn.get("content", []))

    def _add(self, role: str, content: str | list[Json]) -> None:
        """Each tool result is a message of its own in a chat."""
        if isinstance(content, str):
            self.messages.append({"role": role, "content": content})
            return
        blocks = [block for block in content if _tag(block) != "nothing"]
        for index in reversed(range(len(blocks))):
            if _tag(blocks[index]) == "compaction" and blocks[index].get("content"):
                self._compact(blocks[index])
                blocks = blocks[index + 1 :]
                break
        for are_results, run in groupby(blocks, lambda one: one["type"].endswith("tool_result")):
            own = list(run)
            self.messages += map(self._result, own) if are_results else [self._message(role, own)]

    def _compact(self, block: Json) -> None:
        """Its summary takes the place of all that came before."""
        summary = [block["content"], *map(self._text, block.get("tool_changes") or ())]
        self.messages = [{"role": "user", "content": "\n".join(filter(None, summary))}]

    def _result(self, block: Json) -> Json:
        content = block.get("content")
        if _tag(block) == "hosted_result":
            content = _as_json(content)
        elif isinstance(content, list):
            content = [{"type": "text", "text": self._text(one)} for one in content]
        has_failed = block.get("is_error") or block.get("status") == "failed"
        if has_failed or block.get("status") == "running":
            text = content if isinstance(content, str) else _joined(content or ())
            content = as_result(text, has_failed=True) if has_failed else f"Still running: {text}"
        return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}

    def _message(self, role: str, blocks: Iterable[Json]) -> Json:
        texts, thoughts, calls = [], [], []
        for block in blocks:
            if role != "assistant" and _tag(block) in ("thinking", "tool_use"):
                raise ApiError(
                    400, f"only the assistant's messages hold {block['type']}", "messages"
                )
            if _tag(block) == "thinking":
                thoughts.append(block["thinking"])
            elif _tag(block) == "tool_use":
                name = full_name(
                    block["name"], block.get("toolset_name") or block.get("server_name")
                )
                function = {"name": name, "arguments": block["input"]}
                calls.append({"id": block["id"], "type": "function", "function": function})
            elif _tag(block) != "compaction":
                texts.append(self._text(block))
        more = {"reasoning": "\n".join(thoughts), "tool_calls": calls}
        return {"role": role, "content": "\n".join(texts), **{k: x for k, x in more.items() if x}}

    def _text(self, block: Json) -> str:
        match _tag(block):
            case "text":
                return block["text"]
            case "document":
                source = block["source"]
                body = source["data"] if source["type"] == "text" else source["content"]
                whole = body if isinstance(body, str) else _joined(body)
                return "\n".join(filter(None, [block.get("title"), block.get("context"), whole]))
            case "search_result":
                return f"{block['title']} ({block['source']})\n{_joined(block['content'])}"
            case "tool_reference":
                return self._toolbox.restore({"name": block["tool_name"]}) or block["tool_name"]
            case "tool_change" if block["type"] == "tool_removal":
                return self._toolbox.withdraw(_reference(block["tool"]))
            case "tool_change" if "definition" in block["tool"]:
                return self._toolbox.offer_late([as_definition(block["tool"]["definition"])])
            case "tool_change":
                return self._toolbox.restore(_reference(block["tool"]))
        return _as_json(block)


def _reference(tool: Json) -> Json:
    """The tools of an MCP server are never offered, so a reference to one finds nothing."""
    return {"name": tool.get("name") if tool.get("type") == "tool_reference" else None}


def _joined(blocks: Iterable[Json]) -> str:
    return "\n".join(block["text"] for block in blocks)


def _as_json(value: Any) -> str:
    return json.dumps(_readable(value), ensure_ascii=False)


def _readable(value: Any) -> Any:
    """The value without its hints for a cache, and without what is encrypted."""
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    hidden = "encrypted_", "cache_control"
    return {key: _readable(item) for key, item in value.items() if not key.startswith(hidden)}
