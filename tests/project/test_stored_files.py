"""Files that an earlier release stored still open, and are put to use. See stored/README.md.

They were made on one processor, so nothing here compares their floats exactly with fresh ones.
"""

import json
import shutil

import pytest
from safetensors.numpy import load_file

from mtp_jax import __version__
from testkit.shipped import tensors_in
from testkit.stored_models import STORED, write_stored_model

ENGINE = [
    *["--dtype", "float32", "--max-num-seqs", 16, "--max-model-len", 320],
    *["--enable-prefix-caching", "--num-speculative-tokens", 2],
]


@pytest.fixture
def hybrid(rigs, tmp_path):
    """The flags of the `hybrid` model. Asking for `rigs` puts a test beside the rig's programs."""
    return "--model", write_stored_model("hybrid", tmp_path / "hybrid"), *ENGINE


@pytest.fixture
def small(tmp_path):
    return write_stored_model("small", tmp_path / "small")


def read_lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def test_an_orbax_folder_converts_back_to_its_model(run, small, tmp_path):
    flags = "--model", STORED / "orbax-model", "--to", "safetensors"
    code, _, err = run("convert", *flags, "-o", tmp_path / "back")
    assert code == 0, err
    assert tensors_in(tmp_path / "back") == tensors_in(small)


@pytest.mark.usefixtures("padded")
def test_a_half_done_batch_keeps_its_rows_and_is_finished(run, hybrid, tmp_path):
    folder = shutil.copytree(STORED / "batch", tmp_path / "batch")
    output = folder / "answers.jsonl"
    _, _, pending = (folder / "answers.jsonl.resume").read_bytes().split(b"\n", 2)
    stored = output.read_bytes() + pending
    flags = "--max-tokens", 4, "--top-k", 20, "--logprobs", 0, "--seed", 7
    command = "batch", folder / "prompts.jsonl", *hybrid, *flags

    code, _, err = run(*command, "-o", output)
    assert code == 1, err  # One of the stored rows has an empty prompt.
    assert "12 of 12 rows" in err
    assert "8 were done before" in err
    warning = f"begun on mtp-jax 0.1.0 and continues with mtp-jax {__version__}, which may round"
    assert err.count(warning) == 1
    assert output.read_bytes().startswith(stored)

    for _ in ("begin", "resume"):
        assert "may round" not in run(*command, "-o", tmp_path / "fresh.jsonl")[2]
    resumed = read_lines(output)
    fresh = read_lines(tmp_path / "fresh.jsonl")
    count = stored.count(b"\n")
    assert resumed[count:] == fresh[count:] != []
    generated = {"text", "token_ids", "logprobs", "finish_reason", "later_turns"}
    for old, new in zip(resumed[:count], fresh[:count], strict=True):
        added = "seed" if "error" in old else "parsed_reply"
        assert list(old) == [field for field in new if field != added]
        for field in old.keys() - generated:
            assert old[field] == new[field]


@pytest.mark.usefixtures("padded")
def test_a_replay_file_sends_its_requests_again(run, served, speaker, tmp_path):
    replay = STORED / "sweep" / "replay.json"
    flags = "--model", speaker.folder, "--no-score", "--save", tmp_path / "saved.jsonl"
    code, _, err = run("sweep", served.url, "--replay", replay, *flags)
    assert code == 0, err
    (trial,) = read_lines(tmp_path / "saved.jsonl")
    (stored,) = read_lines(replay)
    assert {key: trial[key] for key in stored} == stored
    sent = [row["prompt_token_ids"] for row in trial["rows"]]
    assert sent == [probe["prompt"] for probe in stored["condition"]["probes"]]


@pytest.mark.slow
def test_a_saved_sweep_is_judged(run, hybrid, tmp_path):
    files = "--json", tmp_path / "report.json", "--replay-out", tmp_path / "replay.json"
    saved = STORED / "sweep" / "saved.jsonl"
    code, _, err = run("sweep", saved, *hybrid, "--engine-dtype", "float32", *files)
    assert code == 1, err
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["verdict"] == "corrupted"
    assert len(report["conditions"]) == 10
    assert [x["name"] for x in report["conditions"] if x["failed"]] == ["concurrency 4"]
    assert read_lines(tmp_path / "replay.json") == read_lines(STORED / "sweep" / "replay.json")


@pytest.mark.slow
def test_a_dump_agrees_with_a_fresh_one(run, hybrid, tmp_path):
    stored = STORED / "dump.safetensors"
    fresh = tmp_path / "fresh.safetensors"
    assert run("dump", "--token-ids", "1,2,3,4,5,6", "--out", fresh, *hybrid)[0] == 0
    code, out, err = run("diff", stored, fresh, "--json", tmp_path / "diff.json")
    assert code == 0, out + err
    compared = json.loads((tmp_path / "diff.json").read_text())["tensors"]
    assert {x["name"] for x in compared} == load_file(stored).keys() - {"token_ids"}


@pytest.fixture
def resume_training(run, small, tmp_path):
    folder = shutil.copytree(STORED / "training", tmp_path / "training")
    sizes = "--max-length", 64, "--batch-size", 2, "--depths", 2
    flags = "--model", small, "--dtype", "float32", "--steps", 30, "--report-every", 10
    return lambda: run("train", folder / "data.txt", *flags, *sizes, "-o", folder / "tuned")


@pytest.mark.slow
def test_training_resumes_from_its_step(resume_training, small, tmp_path):
    code, out, err = resume_training()
    assert code == 0, err
    lines = out.splitlines()
    assert [line.partition(",")[0] for line in lines] == ["step 10", "step 20", "step 30"]
    losses = [float(line.split("held-out loss ")[1].split(",")[0]) for line in lines]
    assert losses[0] == pytest.approx(0.4505, abs=5e-4)  # The untrained head's is 0.4553.
    assert losses[0] > losses[1] > losses[2]
    assert tensors_in(tmp_path / "training" / "tuned") != tensors_in(small)


@pytest.mark.slow
def test_a_damaged_work_folder_is_refused(resume_training, tmp_path):
    for file in (tmp_path / "training").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:9])
    code, _, err = resume_training()
    assert (code, "is damaged" in err) == (2, True), err
