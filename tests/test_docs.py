"""The docs' examples run, and their tables are complete."""

import inspect
import re
from pathlib import Path

import pytest

from mtp_jax import LLM, SamplingParams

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


def test_every_option_and_parameter_is_described():
    usage = (ROOT / "docs" / "usage.md").read_text()
    names = [*inspect.signature(LLM).parameters, *inspect.signature(SamplingParams).parameters]
    assert [name for name in names if not re.search(f"`{name}[`=]", usage)] == []
