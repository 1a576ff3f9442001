"""The `mtp-jax` command."""

import gzip
import io
import re
from importlib import import_module

import pytest

from mtp_jax import LLM, SamplingParams
from mtp_jax.cli.terminal import show_table
from mtp_jax.llm import engine_of
from mtp_jax.utils.text_files import read_text_file

QUESTION = "Return the name of the file."
TWO = "--num-speculative-tokens", "2"
ANSWER = ("generate", QUESTION, "--temperature", "0", "--max-tokens", "40", *TWO)
DRAFTED = re.compile(r"\x1b\[32m\x1b\[4m(.*?)\x1b\[0m", re.DOTALL)


def test_generate_prints_the_answer_then_speed_and_acceptance(run):
    code, out, err = run(*ANSWER)
    params = SamplingParams(temperature=0, max_tokens=40, trace=True)
    llm = LLM(num_speculative_tokens=2, max_num_seqs=1, enable_prefix_caching=False)
    (answer,) = llm.chat([{"role": "user", "content": QUESTION}], params)[0].outputs
    assert (code, out) == (0, answer.text + "\n")
    assert re.search(rf"{len(answer.token_ids)} tokens.* [\d.]+ tokens/s", err)
    assert re.search(r"acceptance by position  1: [1-9]\d+%  2: \d+%", err)

    _, coloured, _ = run(*ANSWER, "--show-drafts")
    decode = engine_of(llm).frontend.tokenizer.decode
    runs = [answer.token_ids[step.position :][: step.accepted] for step in answer.steps]
    expected = [decode(tokens, skip_special=True) for tokens in runs]
    assert DRAFTED.findall(coloured) == [text for text in expected if text]
    assert DRAFTED.sub(r"\1", coloured) == out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_generate_reads_standard_input(run, rig, monkeypatch, encoding):
    flags = (*rig.flags, "--raw", "--seed", 1, "--max-tokens", 9)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("é\r\nb\r\n".encode(encoding))))
    assert run("generate", "-", *flags)[:2] == run("generate", "é\nb", *flags)[:2]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"caf\xe9", "the byte 0xe9"),
        (gzip.compress(b"a" * 100, mtime=0)[:-4], "damaged gzip"),
        (b"a" * (2**20 + 1), "larger than 1 MiB"),
        (gzip.compress(b"a" * (2**20 + 1), mtime=0), "larger than 1 MiB"),
    ],
    ids=["latin-1", "cut-off gzip", "too large", "too large once decompressed"],
)
def test_standard_input_that_is_not_a_prompt_is_refused(run, monkeypatch, data, cause):
    monkeypatch.setattr("mtp_jax.cli.generate._MAX_PROMPT_BYTES", 2**20)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    code, out, err = run("generate", "-")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert "standard input is " in err
    assert cause in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_text_file_may_be_joined_from_files_of_any_editor(tmp_path, encoding, pack):
    (tmp_path / "text").write_bytes(pack("\ufeffé\r\n\ufeffb\rc\n".encode(encoding)))
    assert read_text_file(tmp_path / "text", 1000) == "é\nb\nc\n"


def test_a_models_text_cannot_act_on_the_terminal(run, rig):
    flags = ("--raw", "--seed", 1, "--temperature", 50, "--ignore-eos", "--max-tokens", 300)
    code, out, _ = run("generate", "a", *rig.flags, *flags)
    assert code == 0
    assert "\\x1" in out
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", out)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate"], "Missing argument"),
        (["generate", ""], "empty"),
        (["generate", "a", "--top-q", "1"], "--top-q"),
        (["generate", "a", "--top-p", "2"], "top_p"),
        (["generate", "a", "--max-tokens", "many"], "--max-tokens"),
        (["generate", "a", "--num-speculative-tokens", "9"], "num_speculative_tokens"),
        (["generate", "a", "--speculative-config", "{"], "--speculative-config"),
        (["generate", "a", "--model", "./no\nsuch\x1b[2J"], "not a folder"),
        (["generate", "a b c d e f g h", "--max-model-len", "8"], "max_model_len=8"),
        (["generate", "a", "--num-speculative-tokens", "two"], "auto"),
        (["translate"], "translate"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_2(run, arguments, cause):
    code, out, err = run(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert "\x1b" not in err


@pytest.mark.parametrize("arguments", [[], ["--help"], ["generate", "-h"], ["--version"]])
def test_help(run, arguments):
    code, out, _ = run(*arguments)
    assert code == 0
    assert "mtp-jax" in out


@pytest.mark.parametrize("kind", [ValueError, TypeError, KeyError, RuntimeError])
def test_a_bug_of_ours_shows_its_traceback_and_is_no_verdict(run, monkeypatch, kind):
    def broken(**options):
        raise kind("planted \x1b[2J")

    monkeypatch.setattr("mtp_jax.cli.generate.LLM", broken)
    code, out, err = run("generate", "a")
    assert (code, out) == (70, "")
    assert re.search(rf"(?s)Traceback .* in broken\n.*{kind.__name__}: .?planted", err)
    assert "mtp-jax: error" not in err
    assert "\x1b" not in err


def test_a_missing_package_is_named_but_a_missing_module_of_ours_is_a_bug(run, monkeypatch):
    monkeypatch.setattr("mtp_jax.cli.generate.LLM", lambda **_: import_module("not_installed"))
    code, _, err = run("generate", "a")
    assert (code, err.count("\n")) == (2, 1)
    assert "package not_installed" in err
    for module in ("mtp_jax.absent", "jax.absent"):
        monkeypatch.setattr(
            "mtp_jax.cli.generate.LLM", lambda name=module, **_: import_module(name)
        )
        assert run("generate", "a")[0] == 70


def test_a_table_that_goes_to_a_file_keeps_its_lines_whole(capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    cell = "a long detail, " * 9 + "and its end"
    show_table(["check", "detail"], [["reference", cell]])
    assert cell in capsys.readouterr().out
