"""Every field, block and tool type of the SDKs' requests is honoured, harmless or refused by name.

A request is made for each value that the installed types allow. It is honoured if that changes what
the engine is asked or how it is answered. What is harmless or refused is listed here, so anything
new in an SDK fails this test until someone has decided what it is.
"""

import re
import types
import typing
from collections.abc import Mapping
from functools import cache
from typing import get_args, get_origin

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from typing_extensions import get_type_hints, is_typeddict

from mtp_serve import schema
from mtp_serve.bodies import validated
from mtp_serve.builtin_tools import LEFT_OUT, SEARCHES
from mtp_serve.errors import ApiError
from mtp_serve.jobs import RequestReader
from mtp_serve.routes.messages import Messages
from mtp_serve.routes.responses import Responses
from testkit.serving import HELLO

# A path has the names of fields, the type or role of each object in brackets, and `=` and a value.
HARMLESS = r"""
    ^(model|user|metadata|store|service_tier|safety_identifier|prediction|prompt_cache_\w+)\b
    ^(access_programs|storage_routing|image|max_tool_calls|include|truncation|web_search_options)\b
    ^(container|diagnostics|inference_geo|speed|user_profile_id|workspace_id|betas|billing_policy)\b
    ^(fallback_credit_token|fallbacks|mcp_servers|server_timeout_minutes)\b
    ^(best_of|background|modalities|resumption\[disabled\])$
    cache_control prompt_cache_breakpoint include_obfuscation encrypted_ \.signature$
    \.(id|call_id|tool_call_id|tool_use_id|status|phase|async|caller|citations|annotations)\b
    \.(display|block_binding|eager_input_streaming|max_characters|allowed_callers)\b
    ^reasoning\.(summary|generate_summary|mode)$ \[output_text\]\.logprobs
    \[(redacted_thinking|fallback)\] \[(mcp_tool|mcp_toolset)_reference\]
    json_schema\]?\.(name|description|strict)$ ^stream_options$ \.media_type$
    format\[text\]$ \[(bash|memory|text_editor)_\d+\]\.name$ \[additional_tools\]\.role$
    \[shell\]\.environment\[(container_|local\]$) \[shell_call\]\.environment
    _output\]\.(name|namespace|max_output_length|execution)$ \[tool_search_call\]\.execution$
    \[tool_result\]\.toolset_name$
"""
# These matter only beside other tools or earlier turns. test_agents.py has them.
CONDITIONAL = r"""
    \.defer_loading$ ^context_management \.tools\.(remove|(add|replace)\.reference)\[
"""
REFUSED = r"""
    ^(best_of|suffix|audio|modalities=audio|moderation|background\w*|conversation|prompt)\b
    ^(previous_response_id|compaction|thread|resumption\[enabled\]|output_config\.task_budget)
    ^context_management(\.(compact_threshold|type)|$) edits\[(clear_tool_uses|compact)_
    reasoning\.(experimental|mode) \[assistant\]\.audio
    \[(file|image|image_url|input_(audio|file|image|video_reference)|container_upload)\]
    ^input\[(compaction|compaction_trigger|item_reference|image_generation_call)\]
    ^input\[(computer_call|video_metadata_call|video_read_call)(_output)?\]
    \[document\]\.source\[(base64|url|file)\]
    ^messages\[user\]\.content\[(thinking|(mcp_|server_)?tool_use)\]
    ^tool_choice\[(?!function|custom|allowed_tools)
"""
OBJECT = {"type": "object"}
FUNCTIONS = [{"name": name, "parameters": OBJECT} for name in "fg"]
APIS = {
    "completions": (completion_create_params.CompletionCreateParamsBase, schema.Completion),
    "chat": (chat_create_params.CompletionCreateParamsBase, schema.Chat),
    "responses": (response_create_params.ResponseCreateParamsBase, Responses),
    "messages": (message_create_params.MessageCreateParamsBase, Messages),
    "beta": (beta_create_params.MessageCreateParamsBase, Messages),
}
VALID = {
    schema.Completion: {"prompt": "a", "stream": True},
    schema.Chat: {
        "messages": HELLO,
        "tools": [{"type": "function", "function": one} for one in FUNCTIONS],
        "stream": True,
        "logprobs": True,
    },
    Responses: {"input": HELLO, "tools": [{"type": "function", **one} for one in FUNCTIONS]},
    Messages: {"messages": HELLO, "tools": [{"name": x, "input_schema": OBJECT} for x in "fg"]},
}
# Where any text or any object would not do.
SPECIAL = {
    "logit_bias": [{"5": 1}],
    "model": ["m"],
    "allowed_tools.tools": [[{"type": "function", "function": {"name": x}}] for x in "fg"],
    "tool_choice[allowed_tools].tools": [[{"type": "function", "name": x}] for x in "fg"],
    "[tool_reference].tool_name": ["f", "g"],
    "s[custom].name": ["h", "i"],
    "definition[custom].name": ["h", "i"],
}
# What an object needs, beyond what its type requires, for its other fields to matter.
USEFUL = {
    "[document]": {"source": {"type": "text", "data": "f"}},
    "[compaction]": {"content": "f"},
    ".json_schema": {"schema": OBJECT},
    "[tool_search]": {"execution": "client"},
    "[shell_call_output].output": {"outcome": {"type": "exit", "exit_code": 0}},
    "[system]": {"content": "f"},
}


def bare(hint):
    while get_origin(hint) in (typing.Required, typing.NotRequired, typing.Annotated):
        hint = get_args(hint)[0]
    return hint


@cache
def fields_of(kind):
    """The hints of its fields, and the names of those that it needs."""
    hints = get_type_hints(kind, include_extras=True)
    needed = {name for name, hint in hints.items() if "Required[" in str(hint)[:60]}
    return {name: bare(hint) for name, hint in hints.items()}, needed | (hints.keys() & {"type"})


def samples(hint, path, within=()):
    """Yield a path, a value that has it, and that value with less or something else there."""
    hint = bare(hint)
    origin, arguments = get_origin(hint), get_args(hint)
    if special := next((x for end, x in SPECIAL.items() if path.endswith(end)), None):
        yield from ((path, value, None) for value in special)
    elif origin in (typing.Union, types.UnionType):
        for member in arguments:
            yield from samples(member, path, within) if member is not types.NoneType else ()
    elif origin is typing.Literal:
        yield from ((f"{path}={value}", value, None) for value in arguments)
    elif is_typeddict(hint):
        yield from () if hint in within else objects(hint, path, (*within, hint))
    elif hint is object or (origin and issubclass(origin, Mapping)):
        yield from ((path, value, None) for value in (OBJECT, OBJECT | {"title": "g"}))
    elif origin:
        for inner, value, other in samples(arguments[0], path, within):
            yield inner, [value], other and [other]
    else:
        values = {str: ["f", "g"], int: [1, 2], float: [0.5], bool: [True, False]}.get(hint, ())
        yield from ((path, value, None) for value in values)


def objects(kind, path, within):
    hints, needed = fields_of(kind)
    key = next((key for key in ("type", "role") if get_origin(hints.get(key))), None)
    for label in [value for _, value, _ in samples(hints[key], "")] if key else [None]:
        own = f"{path}[{label}]" if key else path
        least = {name: next(samples(hints[name], f"{own}.{name}", within))[1] for name in needed}
        least |= {key: label} if key else {}
        least |= next((fields for end, fields in USEFUL.items() if own.endswith(end)), {})
        yield own, least, None
        for name in sorted(hints.keys() - {key}):
            for inner, value, other in samples(hints[name], f"{own}.{name}", within):
                yield inner, least | {name: value}, least | ({name: other} if other else {})


def meaning(reader, model, body):
    """All that decides an answer, or else the error."""
    try:
        parsed = validated(model, body)
        if model is schema.Completion:
            job = reader.completion(parsed)
            return repr((job, parsed.echo, parsed.stream_options))
        chat = parsed if model is schema.Chat else parsed.as_chat()
        return repr((reader.chat(chat), chat.calling, chat.stream_options))
    except ApiError as error:
        return error


class Recorder:
    """Stands for an engine whose template writes all that Qwen's may read."""

    def __init__(self, llm):
        self._llm = llm

    def __getattr__(self, name):
        return getattr(self._llm, name)

    def chat_prompt(self, messages, **options):
        source = (
            "{% for m in messages %}{{ m.role, m.name, m.content, m.reasoning_content }}"
            "{% for c in m.tool_calls or () %}{{ c.function | tojson(sort_keys=True) }}{% endfor %}"
            "{% endfor %}{{ tools | tojson(sort_keys=True) }}"
            "{{ reasoning_effort, enable_thinking, preserve_thinking, verbosity }}"
        )
        prompt = self._llm.chat_prompt(messages, **options | {"limit": 9999}, chat_template=source)
        return {"prompt": prompt["prompt"], "prompt_token_ids": [1]}


def with_field(valid, name, value):
    """A message comes between two questions, since some kinds matter only there."""
    is_conversation = name in ("messages", "input") and isinstance(value, list)
    return valid | {name: [*HELLO, *value, *HELLO] if is_conversation else value}


def listed(patterns, path):
    return next((one for one in patterns.split() if re.search(one, path)), None)


def is_within_a_tool_left_out(path):
    hosted = "|".join([*LEFT_OUT, *SEARCHES - {"tool_search"}])
    return re.search(rf"(tools|definition)\[({hosted})(_[\d_]+)?\]", path)


@pytest.mark.parametrize("api", APIS)
def test_every_value_is_honoured_or_known_to_be_harmless_or_refused(speaker, api):
    kind, model = APIS[api]
    reader = RequestReader(Recorder(speaker.llm), ["m"])
    valid = VALID[model]
    honoured, taken, surprises = set(), set(), {}
    for name, hint in fields_of(kind)[0].items():
        for path, value, other in samples(hint, name):
            if path.count(".") > 1 and is_within_a_tool_left_out(path.rpartition(".")[0]):
                continue
            found = meaning(reader, model, with_field(valid, name, value))
            if isinstance(found, ApiError):
                words = set(re.findall(r"\w+", path)) - {"messages", "input", "tools", "content"}
                is_named = any(word in found.message for word in words)
                if not (listed(REFUSED, path) and is_named and found.status == 400):
                    surprises[path] = found.message
                continue
            field = path.partition("=")[0]
            taken.add(field)
            usual = with_field(valid, name, other) if other else valid
            if found != meaning(reader, model, usual):
                honoured |= {field[: end.start()] for end in re.finditer(r"[.[]|$", field)}
    for field in taken - honoured:
        if not (listed(HARMLESS + CONDITIONAL, field) or is_within_a_tool_left_out(field)):
            surprises[field] = "it is ignored"
    assert not surprises, "\n".join(f"{path}: {why:.90}" for path, why in sorted(surprises.items()))
    assert len(honoured) > 10
