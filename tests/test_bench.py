"""`mtp-jax bench`."""

import json
import re
import shutil
from itertools import cycle

import pytest
from rig import LIMIT
from tiny import CONFIGS

from mtp_jax.tools.bench.contenders import Ours, right_drafts


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--batch-sizes", "1,0"], "--batch-sizes"),
        (["--batch-sizes", "8", "--max-num-seqs", "4"], "--batch-sizes"),
        (["-k", "two"], "--drafts"),
        (["--url", "http://localhost", "-k", "2"], "--url"),
        (["--simulate-acceptance", "75"], "--simulate-acceptance"),
        (["--prefill-tokens", "100", "--max-model-len", "64"], "--prefill-tokens"),
        (["--json", "/no/such/folder/out.json"], "--json"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_2(run, flags, cause):
    code, out, err = run("bench", *flags)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert "\x1b" not in err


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
