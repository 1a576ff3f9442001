"""The demo's text: the functions of Python's standard library, as questions and answers."""

import ast
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

_SKIPPED = {"site-packages", "test", "tests", "idle_test", "encodings", "ensurepip"}


def conversations(held_out: bool) -> list[tuple[str, str]]:
    """The distinct (question, answer) pairs. One file in twenty is held out, by its name's hash."""
    root = Path(sysconfig.get_path("stdlib"))
    pairs: dict[tuple[str, str], bool] = {}
    for file in sorted(root.rglob("*.py")):
        name = file.relative_to(root)
        if not _SKIPPED.isdisjoint(name.parts):
            continue
        unseen = zlib.crc32(name.as_posix().encode()) % 20 == 0
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef):
                for pair in _ask_about(node):
                    # A pair that also occurs in a training file is never held out.
                    pairs[pair] = unseen and pairs.get(pair, True)
    return [pair for pair, unseen in pairs.items() if unseen == held_out]


def _ask_about(function: ast.FunctionDef) -> Iterator[tuple[str, str]]:
    """Ask for the body given the signature, and for the function given its docstring's summary."""
    doc = ast.get_docstring(function)
    statements = function.body if doc is None else function.body[1:]
    if not statements:
        return
    signature = f"def {function.name}({ast.unparse(function.args)}):"
    lines = "\n".join(ast.unparse(statement) for statement in statements).splitlines()
    body = "\n".join("    " + line for line in lines if line)
    if not doc:
        yield signature, body
        return
    summary = " ".join(doc.split("\n\n")[0].split())
    yield f'{signature}\n    """{summary}"""', body
    yield summary, f"{signature}\n{body}"
