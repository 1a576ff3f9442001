"""The `mtp-jax` command."""

import io
import json
import re
import shutil
from itertools import cycle

import pytest
from rig import LIMIT
from tiny import CONFIGS

from mtp_jax import LLM, SamplingParams
from mtp_jax.cli.terminal import show_table
from mtp_jax.tools.bench.contenders import Ours, right_drafts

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
    decode = llm._engine.frontend.tokenizer.decode
    runs = [answer.token_ids[step.position :][: step.accepted] for step in answer.steps]
    expected = [decode(tokens, skip_special=True) for tokens in runs]
    assert DRAFTED.findall(coloured) == [text for text in expected if text]
    assert DRAFTED.sub(r"\1", coloured) == out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_generate_reads_standard_input(run, rig, monkeypatch, encoding):
    flags = (*rig.flags, "--raw", "--seed", 1, "--max-tokens", 9)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("é\r\nb\r\n".encode(encoding))))
    assert run("generate", "-", *flags)[:2] == run("generate", "é\nb", *flags)[:2]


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
        (["bench", "--batch-sizes", "1,0"], "--batch-sizes"),
        (["bench", "--batch-sizes", "8", "--max-num-seqs", "4"], "--batch-sizes"),
        (["bench", "-k", "two"], "--drafts"),
        (["bench", "--url", "http://localhost", "-k", "2"], "--url"),
        (["generate", "a", "--num-speculative-tokens", "two"], "auto"),
        (["bench", "--simulate-acceptance", "75"], "--simulate-acceptance"),
        (["bench", "--prefill-tokens", "100", "--max-model-len", "64"], "--prefill-tokens"),
        (["bench", "--json", "/no/such/folder/out.json"], "--json"),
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


def test_bench_simulates_acceptance_and_says_so(run, rig, tmp_path):
    work = ("--batch-sizes", "1,2", "-k", "0,2", "--prefill-tokens", 64, "--context", 20)
    flags = ("--repeats", 1, "--simulate-acceptance", 0.75, "--json", tmp_path / "out.json")
    code, out, _ = run("bench", *rig.flags, *work, *flags)
    prefill, *rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert (code, prefill["work"]) == (0, "prefill")
    assert "simulated acceptance of 0.75" in out
    assert [(row["batch"], row["k"]) for row in rows] == [(1, 0), (1, 2), (2, 0), (2, 2)]
    assert [row["tokens_per_step"] for row in rows] == [1, 1 + 0.75 + 0.75**2] * 2
    assert [row["simulated_acceptance"] for row in rows] == [None, 0.75] * 2


@pytest.mark.parametrize("k", [2, "auto"])
def test_simulated_acceptance_keeps_the_loop_a_step_ahead(rig, monkeypatch, k):
    ours = Ours(rig.llm)
    engine = rig.engine
    read = engine._read
    reads = []

    def watched(flight, results):
        result, seconds = read(flight, results)
        if engine.script and flight.plan.decoding:
            reads.append((engine._ahead is not None, flight.k, int(result.accepted[0])))
        return result, seconds

    monkeypatch.setattr(engine, "_read", watched)
    chosen = cycle([2, 0, 2])
    monkeypatch.setattr(engine.chooser, "choose", lambda size: next(chosen))
    ours.decode([[1, 2, 3]], k, steps=12, acceptance=0.6)
    ahead, drafts, accepted = zip(*reads, strict=True)
    assert ahead == (True,) * 11 + (False,)
    assert accepted == tuple(map(min, drafts, right_drafts(0.6, 12, 0)))


def test_bench_times_a_server(run, served, tmp_path):
    work = "--batch-sizes", "1,2", "--prefill-tokens", 16, "--steps", 5, "--repeats", 1
    before = served.metrics()["generation_tokens_total"]
    code, out, _ = run("bench", "--url", served.url + "/v1", *work, "--json", tmp_path / "out")
    rows = json.loads((tmp_path / "out").read_text())["rows"]
    assert (code, [(x["work"], x["batch"]) for x in rows]) == (
        0,
        [("prefill", 1), ("decode", 1), ("decode", 2)],
    )
    assert served.metrics()["generation_tokens_total"] - before == 2 * (1 + 5 + 2 * 5)
    assert "floor" not in out
    code, _, err = run("bench", "--url", served.url, "--prefill-tokens", 1000)
    assert (code, "cannot be timed: HTTP 400" in err) == (2, True)


@pytest.mark.thorough
def test_bench_on_a_bare_config_beside_transformers(run, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3_5"]))
    model = ("--model", tmp_path / "config.json", "--max-num-seqs", 16, "--max-model-len", LIMIT)
    work = ("--batch-sizes", 1, "-k", 0, "--prefill-tokens", 64, "--repeats", 1, "--steps", 2)
    code, out, _ = run("bench", *model, *work, "--random-weights", "--transformers")
    assert code == 0
    assert "weights: random" in out
    assert len(re.findall(r" [\d.]+x", out)) == 2


@pytest.mark.parametrize("without", [[], ["*.jinja"]])
def test_bench_asks_real_questions_with_or_without_a_chat_template(run, rig, tmp_path, without):
    folder = shutil.copytree(
        rig.folder, tmp_path / "model", ignore=shutil.ignore_patterns(*without)
    )
    work = ("--batch-sizes", 1, "-k", 2, "--prefill-tokens", 64, "--repeats", 1, "--steps", 2)
    code, out, _ = run("bench", *rig.flags, "--model", folder, *work)
    assert code == 0
    assert re.search(r"decode +1 +2 ", out)
    assert "simulated" not in out


def test_the_floor_counts_only_the_experts_that_are_read(rig):
    sizes = {path: x.nbytes for path, x in rig.runner.weights.items() if path.startswith("layers")}
    experts = sum(size for path, size in sizes.items() if ".experts." in path)
    output = 272 * 96 * 2
    memory = 4 * 64 * 32 * 4
    cache = 2 * 2 * 32 * 4
    expected = sum(sizes.values()) - experts * 5 / 8 + output + 2 * memory + 100 * cache
    assert rig.runner.capacity.footprint.step_bytes(batch=1, k=0, context=100) == expected


def test_a_table_that_goes_to_a_file_keeps_its_lines_whole(capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    cell = "a long detail, " * 9 + "and its end"
    show_table(["check", "detail"], [["twin", cell]])
    assert cell in capsys.readouterr().out
