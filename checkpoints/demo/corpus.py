"""The demo's text: the functions of Python's standard library, as questions and answers."""

import ast
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

_SKIPPED = {"site-packages", "test", "tests", "idle_test", "encodings", "ensurepip"}


def conversations(held_out: bool) -> list[tuple[str, str]]:
    """Distinct (question, answer) pairs. One file in twenty is held out, chosen by its name."""
    root = Path(sysconfig.get_path("stdlib"))
    pairs: dict[tuple[str, str], bool] = {}
    for file in sorted(root.rglob("*.py")):
        name = file.relative_to(root)
        if _SKIPPED.isdisjoint(name.parts):
            unseen = zlib.crc32(name.as_posix().encode()) % 20 == 0
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef):
                    for pair in _ask_about(node):  # A pair that training has is never held out.
                        pairs[pair] = unseen and pairs.get(pair, True)
    return [pair for pair, unseen in pairs.items() if unseen == held_out]


def _ask_about(function: ast.FunctionDef) -> Iterator[tuple[str, str]]:
    """Signature and docstring in, body out; and the docstring's summary in, function out."""
    doc = ast.get_docstring(function)
    statements = function.body[doc is not None :]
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
