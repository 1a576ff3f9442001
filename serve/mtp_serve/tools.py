"""The tools of all three APIs, as the plain functions that a chat template shows to the model."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mtp_serve.builtin_tools import BUILT_IN, LEFT_OUT, SEARCHES
from mtp_serve.errors import ApiError
from mtp_serve.limits import MAX_TOOL_REFERENCE_CHARACTERS, MAX_TOOLS

Json = dict[str, Any]
_NOT_FOR_THE_MODEL = {"type", "allowed_callers", "async", "defer_loading", "namespace"}
_LONGEST_NAMESPACE = 128  # Each of its tools repeats it.
_INPUT = "input"  # The one parameter of a custom tool, which takes free text.


class Tool(NamedTuple):
    kind: str  # "function", "custom", "tool_search", or a key of `BUILT_IN`.
    name: str
    namespace: str | None
    function: Json  # In a chat's form. Its name includes the namespace.
    is_deferred: bool = False


class Toolbox:
    """`shown` heads the prompt. Tools that come later are shown in place, to keep it cached."""

    def __init__(self, definitions: Iterable[Json] = ()) -> None:
        self.shown: list[Json] = []
        self._tools: dict[str, Tool] = {}
        self._withdrawn: set[str] = set()
        self._index: dict[tuple[str, Any], list[str]] = {}  # By short name, and by namespace.
        self._repeated = 0  # The characters that references to tools have stood for.
        self.offer(definitions)

    @property
    def callable(self) -> list[Json]:
        return [tool.function for name, tool in self._tools.items() if name not in self._withdrawn]

    def offer(self, definitions: Iterable[Json]) -> None:
        """A deferred tool waits to be found, unless that would take a search that we lack."""
        definitions = list(definitions)
        shows_all = any(_kind(one) in SEARCHES and not _is_clients(one) for one in definitions)
        tools = self._added(definitions)
        self.shown += [tool.function for tool in tools if shows_all or not tool.is_deferred]

    def offer_late(self, definitions: Iterable[Json]) -> str:
        """Return the text that shows these tools to the model."""
        return _listed(self._added(definitions))

    def restore(self, reference: Mapping[str, Any]) -> str:
        """Like `offer_late`, for tools that have been defined."""
        names = self._names(reference)
        self._withdrawn -= set(names)
        text = _listed([self._tools[name] for name in names])
        self._count([text])
        return text

    def withdraw(self, reference: Mapping[str, Any] | None) -> str:
        """Return the text that tells the model. None stands for every tool."""
        names = self._count(list(self._tools)) if reference is None else self._names(reference)
        self._withdrawn |= set(names)
        return f"These tools can no longer be called: {', '.join(names)}" if names else ""

    def called(self, name: str) -> Tool:
        """A model may also make up a name, which the client must hear of."""
        return self._tools.get(name) or Tool("function", name, None, {})

    def choice(self, given: str | Json) -> str | Json:
        """A `tool_choice` as a chat with plain functions would have it."""
        if isinstance(given, str):
            return given
        if _kind(given) != "allowed_tools":
            names = self._names(given)
            if not names and _kind(given) not in ("function", "custom"):
                cause = (
                    f"tool_choice asks for {_kind(given):.60}, which is not offered to the model"
                )
                raise ApiError(400, cause, "tool_choice")
            return {"function": {"name": next(iter(names), _flat(given).get("name"))}}
        allowed = _flat(given)
        listed = allowed.get("tools")
        if not isinstance(listed, list) or not all(isinstance(one, dict) for one in listed):
            raise ApiError(400, "tool_choice needs a list of allowed tools", "tool_choice")
        names = [name for one in listed for name in self._allowed(one)]
        chosen = [{"name": name} for name in dict.fromkeys(names)]
        if not chosen and allowed.get("mode") == "auto":
            return "none"
        return {"type": "allowed_tools", "allowed_tools": {**allowed, "tools": chosen}}

    def _allowed(self, reference: Json) -> list[str]:
        """A function that was never defined stays, so that it is refused."""
        is_function = _kind(reference) in ("function", "custom")
        return self._names(reference) or [str(_flat(reference).get("name"))] * is_function

    def _names(self, reference: Mapping[str, Any]) -> list[str]:
        """The names under which the model knows the tools that a client refers to."""
        kind, flat = _kind(reference), _flat(reference)
        name = str(flat.get("name", kind))
        exact = full_name(name, flat.get("namespace"))
        if kind != "namespace" and exact in self._tools:
            return [exact]
        field = "namespace" if kind == "namespace" else "name"
        return self._count(self._index.get((field, name), []))

    def _count(self, texts: list[str]) -> list[str]:
        """A short reference may stand for much, so a request could multiply its own size."""
        self._repeated += sum(map(len, texts))
        if self._repeated > MAX_TOOL_REFERENCE_CHARACTERS:
            limit = f"{MAX_TOOL_REFERENCE_CHARACTERS:,} characters"
            raise ApiError(400, f"the references to tools stand for over {limit}", "tools")
        return texts

    def _added(self, definitions: Iterable[Json]) -> list[Tool]:
        tools = [tool for definition in definitions for tool in _tools_of(definition)]
        for tool in tools:
            name = full_name(tool.name, tool.namespace)
            if self._tools.get(name, tool)[:3] != tool[:3]:
                raise ApiError(400, f"two different tools would both be {name:.60}", "tools")
            if name not in self._tools:
                self._index.setdefault(("name", tool.name), []).append(name)
                self._index.setdefault(("namespace", tool.namespace), []).append(name)
            self._tools[name] = tool
            self._withdrawn.discard(name)
        if len(self._tools) > MAX_TOOLS:
            raise ApiError(400, f"there may be at most {MAX_TOOLS} tools in all", "tools")
        return tools


def full_name(name: str, namespace: object) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_arguments(text: object) -> Json:
    return {_INPUT: text}


def custom_input(arguments: str) -> str:
    """The text of a call of a custom tool, even if the model has misnamed its parameter."""
    given = json.loads(arguments or "{}")
    values = [given[_INPUT]] if _INPUT in given else list(given.values()) or [""]
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments


def as_result(text: str, *, has_failed: bool) -> str:
    """No template has a way to mark a failure."""
    return f"Error: {text}" if has_failed else text


def with_plain_calls(message: Any) -> Any:
    """A chat's message, with its custom calls and OpenAI's older forms as calls of functions."""
    if message["role"] == "function":
        return message | {"role": "tool"}
    calls = list(message.get("tool_calls") or ())
    if message.get("function_call"):
        calls.append({"type": "function", "function": message["function_call"]})
    for index, call in enumerate(calls):
        if isinstance(custom := call.get("custom"), dict):
            function = {
                "name": custom.get("name"),
                "arguments": custom_arguments(custom.get(_INPUT)),
            }
            calls[index] = {"id": call.get("id"), "type": "function", "function": function}
    return message | {"tool_calls": calls} if calls else message


def _kind(definition: Mapping[str, Any]) -> str:
    """Its type, less the date of its version."""
    return re.sub(r"_\d{4}_?\d\d_?\d\d$", "", str(definition.get("type") or "function"))


def _flat(definition: Mapping[str, Any]) -> Mapping[str, Any]:
    """A chat has under the name of a type what the other APIs have beside it."""
    inner = definition.get(_kind(definition))
    return inner if isinstance(inner, dict) else definition


def _is_clients(definition: Json) -> bool:
    """Whether the client runs a tool that a server might also run."""
    if _kind(definition) == "tool_search":
        return definition.get("execution") == "client"
    environment = definition.get("environment")
    is_local = not isinstance(environment, dict) or environment.get("type") == "local"
    return is_local and _kind(definition) in BUILT_IN


def _tools_of(definition: Any, namespace: str | None = None) -> Iterator[Tool]:
    if not isinstance(definition, dict):
        raise ApiError(400, f"a tool must be an object, not {definition!r:.60}", "tools")
    kind, flat = _kind(definition), _flat(definition)
    callers = flat.get("allowed_callers")
    is_hosted = (kind in SEARCHES or kind in BUILT_IN) and not _is_clients(definition)
    if kind in LEFT_OUT or is_hosted or (isinstance(callers, list) and "direct" not in callers):
        return
    name = flat.get("name", kind if kind in BUILT_IN or kind in SEARCHES else None)
    if kind not in ("function", "custom", "namespace", "tool_search", *BUILT_IN):
        raise ApiError(400, f"tools of the type {kind:.60} are not supported", "tools")
    if not isinstance(name, str):
        raise ApiError(400, f"a tool of the type {kind} needs a name", "tools")
    if kind == "namespace" and (namespace or len(name) > _LONGEST_NAMESPACE):
        cause = f"a namespace may have {_LONGEST_NAMESPACE} characters, and cannot be in another"
        raise ApiError(400, cause, "tools")
    if kind == "namespace":
        yield from _members(flat, name)
    elif kind == "function" and flat is not definition:  # The order of its keys is in the prompt.
        yield Tool(kind, name, None, definition)
    else:
        function = _function(kind, flat) | {"name": full_name(name, namespace)}
        whole = {"type": "function", "function": function}
        yield Tool(kind, name, namespace, whole, is_deferred=bool(flat.get("defer_loading")))


def _members(group: Mapping[str, Any], namespace: str) -> Iterator[Tool]:
    """The first of them carries the namespace's description, which may be long."""
    listed = group.get("tools")
    if not isinstance(listed, list):
        raise ApiError(400, f"the namespace {namespace:.60} needs a list of tools", "tools")
    members = [tool for member in listed for tool in _tools_of(member, namespace)]
    if members and group.get("description"):
        function = members[0].function["function"]
        about = f"About the tools named {namespace}__*: {group['description']}"
        function["description"] = f"{function.get('description', '')}\n\n{about}".lstrip()
    return iter(members)


def _function(kind: str, flat: Mapping[str, Any]) -> Json:
    stated = {key: x for key, x in flat.items() if x is not None and key not in _NOT_FOR_THE_MODEL}
    if kind in BUILT_IN:
        own: Json = {key: stated[key] for key in ("strict", "input_examples") if key in stated}
        environment = stated.get("environment")
        if isinstance(environment, dict) and environment.get("skills"):
            own["skills"] = environment["skills"]
        return {"name": kind, **BUILT_IN[kind], **own}
    if kind == "tool_search":
        return {"name": kind} | {key: x for key, x in stated.items() if key != "execution"}
    return _custom_function(stated) if kind == "custom" else stated


def _custom_function(stated: Json) -> Json:
    """A regular expression is enforced. A Lark grammar is only shown."""
    form = stated.pop("format", None)
    grammar = _flat(form) if isinstance(form, dict) else {}
    text: Json = {"type": "string"}
    if grammar.get("syntax") == "regex":
        text["pattern"] = f"^(?:{grammar.get('definition')})$"
        stated["strict"] = True
    elif grammar.get("definition"):
        text["description"] = f"Text that follows this Lark grammar:\n{grammar['definition']}"
    parameters = {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT]}
    return stated | {"parameters": parameters}


def _listed(tools: list[Tool]) -> str:
    lines = [json.dumps(tool.function, ensure_ascii=False) for tool in tools]
    return "\n".join(["These tools can now be called:", *lines]) if tools else ""
