"""The tools that OpenAI's and Anthropic's APIs know by their type, less the date of its version."""

from typing import Any

LEFT_OUT = {
    # The provider runs these. A request may offer them, but the model is not told of them.
    *("advisor", "clock", "code_execution", "code_interpreter", "file_search", "image_generation"),
    *("mcp", "mcp_toolset", "programmatic_tool_calling", "wait"),
    *("web_fetch", "web_search", "web_search_preview"),
    # These answer with images.
    *("browser_toolset", "computer", "computer_toolset", "computer_use_preview", "video_read"),
}
SEARCHES = {"tool_search", "tool_search_tool_bm25", "tool_search_tool_regex"}
"""They find deferred tools. Only the first can be run by the client."""

_TEXT = {"type": "string"}
_INTEGER = {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}


def _tool(description: str, required: int, /, **properties: Any) -> dict[str, Any]:
    """So many of the first parameters are `required`."""
    names = list(properties)[:required]
    parameters = {"type": "object", "properties": properties, "required": names}
    return {"description": description, "parameters": parameters}


def _one_of(*names: str) -> dict[str, Any]:
    return _TEXT | {"enum": list(names)}


_EDITS = "view", "create", "str_replace", "insert"
_EDITING = {
    "path": _TEXT,
    "view_range": {"type": "array", "items": _INTEGER},
    **dict.fromkeys(("file_text", "old_str", "new_str", "insert_text"), _TEXT),
    "insert_line": _INTEGER,
}

BUILT_IN = {
    "shell": _tool(
        "Run shell commands, one after another.",
        1,
        commands=_TEXTS,
        timeout_ms=_INTEGER,
        max_output_length=_INTEGER,
    ),
    "local_shell": _tool(
        "Run a program. The command is its name and then its arguments.",
        1,
        command=_TEXTS,
        working_directory=_TEXT,
        timeout_ms=_INTEGER,
    ),
    "apply_patch": _tool(
        "Create, change or delete one file. In the diff, @@ starts a hunk, and each other line "
        "starts with +, - or a space.",
        2,
        type=_one_of("create_file", "update_file", "delete_file"),
        path=_TEXT,
        diff=_TEXT,
    ),
    "bash": _tool(
        "Run a command in a shell that lasts, or restart that shell.",
        0,
        command=_TEXT,
        restart={"type": "boolean"},
    ),
    "text_editor": _tool(
        "View, create or edit a file. str_replace needs old_str to occur exactly once.",
        2,
        command=_one_of(*_EDITS),
        **_EDITING,
    ),
    "memory": _tool(
        "Keep notes that outlast this conversation, in files below /memories.",
        1,
        command=_one_of(*_EDITS, "delete", "rename"),
        **_EDITING,
        old_path=_TEXT,
        new_path=_TEXT,
    ),
}
"""The client runs these. Their makers' models know them by heart, so they come with no schema."""
