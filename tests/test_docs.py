"""The docs' examples run, and their tables are complete."""

import inspect
import re
from pathlib import Path

import pytest

from mtp_jax import LLM, SamplingParams
from mtp_serve import schema

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]


@pytest.mark.thorough
@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_runs(code, capsys):
    exec(code, {})
    assert capsys.readouterr().out.strip()


def test_every_field_of_a_request_is_described():
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("usage.md", "server.md"))
    bodies = schema.Completion, schema.Chat, schema.Tokenize, schema.Detokenize
    assert {
        name for body in bodies for name in body.model_fields if f"`{name}`" not in pages
    } == set()


def test_every_option_and_parameter_is_described():
    usage = (ROOT / "docs" / "usage.md").read_text()
    names = [*inspect.signature(LLM).parameters, *inspect.signature(SamplingParams).parameters]
    assert [name for name in names if not re.search(f"`{name}[`=]", usage)] == []
