"""`StructuredOutputsParams`, and the other spellings that requests have for it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from mtp_jax.errors import InputError, located, require_bool, require_choice

MAX_CHARACTERS = 1 << 20
"""The longest schema, pattern, grammar or list of choices or tools, as JSON."""

_FORMATS = ("json", "regex", "choice", "grammar", "json_object")
_GUIDED = {f"guided_{name}": name for name in (*_FORMATS, "whitespace_pattern")}
REQUEST_FIELDS = ("response_format", *_GUIDED, "tool_choice", "parallel_tool_calls")
"""What `from_request` reads, besides `structured_outputs` and `tools`."""


@dataclass(frozen=True)
class StructuredOutputsParams:
    """The form that an answer must have after its reasoning. See docs/structured-output.md.

    Give one of the first five fields, or `tools`, or both to allow either.
    """

    json: str | Mapping[str, Any] | None = None  # A JSON schema.
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # In Lark or GBNF.
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None  # In OpenAI's form.
    require_tool_call: bool = False
    parallel_tool_calls: bool = True

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            if isinstance(declared.default, bool) or value is not None:
                object.__setattr__(self, declared.name, _checked(declared.name, value))
        given = [name for name in _FORMATS if getattr(self, name) not in (None, False)]
        if len(given) > 1:
            raise InputError(f"structured_outputs has both {given[0]} and {given[1]}; give one")
        if not given and not self.tools:
            raise InputError(f"structured_outputs needs one of {', '.join(_FORMATS)}")
        if self.require_tool_call and (given or not self.tools):
            raise InputError("require_tool_call needs tools, and leaves no room for another form")
        if self.disable_any_whitespace and self.whitespace_pattern:
            raise InputError("give either disable_any_whitespace or whitespace_pattern")

    @staticmethod
    def from_request(body: Mapping[str, Any]) -> "StructuredOutputsParams | None":
        """What a request to OpenAI's or vLLM's API asks for, or None if its answer is free.

        It reads `response_format`, `structured_outputs`, the `guided_*` fields, `tools`,
        `tool_choice` and `parallel_tool_calls`.
        """
        form = _form_of(body)
        calls = _calls_of(body, has_form=bool(form))
        if calls.get("require_tool_call"):  # A call has no content for the form to apply to.
            form = {name: value for name, value in form.items() if name not in _FORMATS}
        return as_structured("structured_outputs", form | calls) if form or calls else None


def states_form(body: Mapping[str, Any]) -> bool:
    """Whether a request has a form of its own, or asks for free text, in place of a default."""
    return any(body.get(name) for name in ("structured_outputs", "response_format", *_GUIDED))


def as_structured(name: str, value: object) -> StructuredOutputsParams:
    """Check the sampling parameter, which may also be given as a dict."""
    if isinstance(value, StructuredOutputsParams):
        return value
    return StructuredOutputsParams(**_known_fields(name, value))


def stated_fields(params: StructuredOutputsParams) -> dict[str, Any]:
    """The fields that differ from their defaults, in a form that `as_structured` takes back."""
    return {
        declared.name: getattr(params, declared.name)
        for declared in fields(params)
        if getattr(params, declared.name) != declared.default
    }


def function_of(tool: Mapping[str, Any]) -> Any:
    return tool.get("function", tool)


def _known_fields(name: str, value: object) -> dict[str, Any]:
    if isinstance(value, StructuredOutputsParams):
        return stated_fields(value)
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a StructuredOutputsParams or a dict, not {value!r:.60}")
    given = {key: item for key, item in value.items() if item is not None}
    if unknown := given.keys() - {declared.name for declared in fields(StructuredOutputsParams)}:
        raise InputError(f"{name} does not support {min(unknown, key=str)!s:.60}")
    return given


def _checked(name: str, value: Any) -> Any:
    """Return a copy, since the caller may go on to change a schema."""
    label = f"structured_outputs' {name}"
    if name in ("regex", "grammar", "whitespace_pattern"):
        if not isinstance(value, str) or not value.strip():
            raise InputError(f"{label} must be a str that is not blank, not {value!r:.60}")
    elif name not in ("json", "choice", "tools"):
        return require_bool(label, value)
    try:
        is_text = name == "json" and isinstance(value, str)
        text = value if is_text else json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
        copied = json.loads(text) if len(text) <= MAX_CHARACTERS else None
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{label} is not valid JSON: {error}") from None
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{label} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    if name == "json" and not isinstance(copied, dict):
        raise InputError(f"{label} must be a JSON schema, which is an object, not {value!r:.60}")
    if name == "choice" and not (_is_list_of(str, copied) and copied):
        raise InputError(f"{label} must be a list of strings that is not empty, not {value!r:.60}")
    if name == "tools":
        _tool_names(copied)
    return copied


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)


def _tool_names(tools: Any) -> list[str]:
    functions = list(map(function_of, tools)) if _is_list_of(Mapping, tools) else None
    if not _is_list_of(Mapping, functions):
        raise InputError(f"tools must be a list of functions, not {tools!r:.60}")
    names = [function.get("name") for function in functions or ()]
    if not all(isinstance(name, str) and name for name in names):
        raise InputError("tools must each have a name")
    return names


def _form_of(body: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the fields that say what the content must be. No two of them may say it."""
    parts = {
        field: {name: body[field]} for field, name in _GUIDED.items() if body.get(field) is not None
    }
    if body.get("structured_outputs") is not None:
        parts["structured_outputs"] = _known_fields(
            "structured_outputs", body["structured_outputs"]
        )
    if body.get("response_format") is not None:
        with located("response_format"):
            parts["response_format"] = _response_format(body["response_format"])
    saying = [field for field, part in parts.items() if not part.keys().isdisjoint(_FORMATS)]
    if len(saying) > 1:
        raise InputError(f"{saying[0]} and {saying[1]} both constrain the answer; give one")
    return {name: value for part in parts.values() for name, value in part.items()}


def _response_format(given: object) -> dict[str, Any]:
    kind = given.get("type") if isinstance(given, Mapping) else None
    if not isinstance(given, Mapping) or kind not in ("text", "json_object", "json_schema"):
        raise InputError(f"its type must be text, json_object or json_schema, not {kind!r:.60}")
    present = {key for key, value in given.items() if value is not None}
    if unknown := present - {"type", kind}:
        raise InputError(f"the type {kind} does not take {min(unknown, key=str)!s:.60}")
    if kind != "json_schema":
        return {"json_object": True} if kind == "json_object" else {}
    named = given.get("json_schema")
    if not isinstance(named, Mapping) or named.get("schema") is None:
        raise InputError('it needs "json_schema": {"schema": ...}')
    return {"json": named["schema"]}


def _calls_of(body: Mapping[str, Any], has_form: bool) -> dict[str, Any]:
    """Calls need a grammar if they are required or strict, or are the alternative to a form."""
    choice = body.get("tool_choice") or "auto"
    tools = body.get("tools") or []
    if choice == "none" or (choice == "auto" and not tools):
        return {}
    parallel = body.get("parallel_tool_calls")
    calls = {"tools": tools, "parallel_tool_calls": True if parallel is None else parallel}
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        return calls | _allowed_calls(choice.get("allowed_tools"), tools)
    if choice == "auto":
        functions = map(function_of, tools) if _is_list_of(Mapping, tools) else ()
        is_strict = any(isinstance(one, Mapping) and one.get("strict") for one in functions)
        return calls if has_form or is_strict else {}
    if not tools:
        raise InputError("tool_choice asks for a call, but there are no tools")
    if choice != "required":
        calls = {"tools": _chosen_tools([choice], tools), "parallel_tool_calls": False}
    return calls | {"require_tool_call": True}


def _allowed_calls(allowed: Any, tools: Any) -> dict[str, Any]:
    given = allowed if isinstance(allowed, Mapping) else {}
    mode = require_choice("tool_choice's mode", given.get("mode"), ("auto", "required"))
    if not (_is_list_of(Mapping, given.get("tools")) and given["tools"]):
        raise InputError("tool_choice needs a list of allowed tools that is not empty")
    return {"tools": _chosen_tools(given["tools"], tools), "require_tool_call": mode == "required"}


def _chosen_tools(choices: Sequence[object], tools: Any) -> list[Mapping[str, Any]]:
    by_name = dict(zip(_tool_names(tools), tools, strict=True))
    chosen = []
    for choice in choices:
        function = function_of(choice) if isinstance(choice, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if not isinstance(name, str):
            raise InputError(
                f"tool_choice must be auto, none, required or a named function, not {choice!r:.80}"
            )
        if name not in by_name:
            raise InputError(f"tool_choice names {name!r:.60}, which is not among the tools")
        chosen.append(by_name[name])
    return chosen
