"""The docs' examples run, their tables are complete, and whatever they link to or name exists."""

import inspect
import re
from collections import defaultdict
from functools import cache

import pytest

from mtp_jax import LLM, SamplingParams
from mtp_jax.cli.vllm_flags import from_vllm
from mtp_jax.oracle.verdict.decide import Rule, decide
from mtp_serve import schema
from testkit import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
    ROOT / "checkpoints" / "canary" / "README.md",
    ROOT / "checkpoints" / "demo" / "README.md",
    ROOT / "checkpoints" / "demo_dflash" / "README.md",
    ROOT / "tests" / "published" / "README.md",
]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
SOURCE_PATH = re.compile(
    r"(?<![\w./-])(?:\.ci|benchmarks|checkpoints|docs|examples|mtp_jax|scripts|serve|testkit|tests)/[\w./-]*"
)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9](?![\w-])")


def name_of(page):
    return str(page.relative_to(ROOT))


each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def code_blocks(page, language):
    return [code for kind, code in FENCE.findall(page.read_text()) if kind == language]


def prose(page):
    return FENCE.sub("", page.read_text())


def inline_code(page):
    return re.findall(r"`([^`]+)`", prose(page))


def shell_commands(page):
    """Each line of the page's shell blocks, with continuation lines joined and comments dropped."""
    lines = "".join(code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line.partition("#")[0] for line in lines]


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@cache
def flags_by_command():
    """The flags of each command, from the listing that `test_public_surface` keeps true."""
    listing = (ROOT / "tests" / "project" / "public_surface.txt").read_text()
    flags = defaultdict(lambda: {"--help"})
    for command, flag in re.findall(r"^mtp-jax (\w+) (--[\w-]+):", listing, re.M):
        flags[command].add(flag)
    return dict(flags)


def is_ignored_vllm_flag(text):
    """Whether `serve` drops this flag, which the docs give alone or with `a\\|b` for its values."""
    flag, _, values = text.partition(" ")
    return all(from_vllm([flag, *value.split()]) == [] for value in values.split("\\|"))


EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(code_blocks(page, "python"), 1)
]


# The examples run one short request at a time, and all but the README's first engine make two
# drafts. In one worker they therefore share nearly all of their compiled programs.
@pytest.mark.slow
@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, capsys):
    exec(code, {})
    assert capsys.readouterr().out.strip()


def test_every_field_of_a_request_is_described():
    names = "usage.md", "server.md", "structured-output.md"
    pages = "".join((ROOT / "docs" / name).read_text() for name in names)
    bodies = schema.Completion, schema.Chat, schema.Tokenize, schema.Detokenize
    assert {
        name for body in bodies for name in body.model_fields if f"`{name}`" not in pages
    } == set()


def test_every_option_and_parameter_is_described():
    usage = (ROOT / "docs" / "usage.md").read_text()
    names = [*inspect.signature(LLM).parameters, *inspect.signature(SamplingParams).parameters]
    assert [name for name in names if not re.search(f"`{name}[`=]", usage)] == []


def test_the_table_of_rules_has_the_order_and_the_verdicts_of_the_code():
    page = (ROOT / "docs" / "detection.md").read_text()
    table = re.findall(r"^\| `([A-Z_]+)` \|.*\| `(\w+)` \|$", page, re.M)
    code = re.findall(r"return Verdict\.(\w+), Rule\.(\w+)", inspect.getsource(decide))
    assert table == [(rule, verdict.lower()) for verdict, rule in code]
    assert [rule for rule, _ in table] == [rule.name for rule in Rule]


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = (ROOT / "docs").glob("*.md")
    assert [page.name for page in pages if f"({name_of(page)})" not in readme] == []


@each_page
def test_every_relative_link_resolves(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", PAGES[:-1], ids=name_of)  # The last names others' repositories.
def test_every_source_path_and_test_file_exists(page):
    paths = [path.rstrip(".") for path in SOURCE_PATH.findall(page.read_text())]
    paths += [f"tests/*/{x}.py" for x in inline_code(page) if re.fullmatch(r"test_\w+", x)]
    assert [path for path in paths if not any(ROOT.glob(path))] == []


@each_page
def test_every_command_line_uses_its_commands_own_flags(page):
    unknown = []
    for line in [*shell_commands(page), *inline_code(page)]:
        if found := re.match(r"mtp-jax (\w+)", line):
            known = flags_by_command()[found[1]]
            unknown += [(found[0], flag) for flag in FLAG.findall(line) if flag not in known]
    assert unknown == []


@each_page
def test_every_flag_in_the_text_exists(page):
    known = set().union(*flags_by_command().values())
    known.update(FLAG.findall((ROOT / "scripts" / "gpu_report.py").read_text()))
    unknown = []
    for text in inline_code(page):
        if FLAG.match(text):
            flags = set(FLAG.findall(text))
            if not flags <= known and not is_ignored_vllm_flag(text):
                unknown.append(text)
    assert unknown == []
