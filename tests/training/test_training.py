"""Training the head: it sees what decoding sees, learns, and resumes where it stopped."""

import json
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from scipy.special import softmax

from mtp_jax.cli.data_flags import data_file
from mtp_jax.errors import InputError
from mtp_jax.llm import LLM, engine_of
from mtp_jax.model.network import assemble
from mtp_jax.training.corpus import Corpus, Span
from mtp_jax.training.examples import COLUMNS, Example, ExampleReader
from mtp_jax.training.head_loss import HeadLoss, Packed
from mtp_jax.training.teacher import Teacher
from testkit.full_disk import run_with_small_files
from testkit.rig import job
from testkit.serving import HELLO
from testkit.shipped import tensors_in, write_shipped
from testkit.tiny import CONFIGS, write_checkpoint


def test_its_logits_at_every_depth_are_those_of_drafting(rig):
    """Two examples share the row, and each ends with its own greedy drafts."""
    prompts = job(70).prompt, job(30).prompt
    chains = [rig.llm.draft_logits(prompt, 3) for prompt in prompts]
    texts = [[*x, *chain.argmax(1).tolist()] for x, chain in zip(prompts, chains, strict=True)]
    corpus = Corpus([Example(text, len(text) - 4) for text in texts], 128)
    with engine_of(rig.llm).scoring() as scorer:
        rows = Teacher(scorer, corpus).rows([[Span(b"", 0, 73, 69), Span(b"", 73, 33, 29)]])

    @jax.jit
    def logits_and_metrics(weights, rows):
        model = assemble(rig.runner.setup.config, weights)
        row = jax.tree.map(lambda x: x[0], rows)
        guesses, run = HeadLoss().chains(model, row)
        return [model.logits(x, run) for x in guesses], HeadLoss(temperature=0, variation=0)(
            model, row
        )[1]

    logits, metrics = logits_and_metrics(rig.runner.weights, rows)
    for start, chain in zip((69, 73 + 29), chains, strict=True):
        ours = [logits[depth][start + depth] for depth in range(3)]
        np.testing.assert_allclose(ours, chain, atol=2e-4)

    # The loss counts just the chains that start at an emitted token and stay in their example.
    true = [jax.nn.log_softmax(rig.llm.logits(text) / 0.5) for text in texts]
    by_depth = [
        np.mean([
            np.exp(p[at]) @ (p[at] - jax.nn.log_softmax(logits[depth][offset + at] / 0.5))
            for p, offset in zip(true, (0, 73), strict=True)
            for at in range(len(p) - 4 + depth, len(p) - 1)
        ])
        for depth in range(3)
    ]  # fmt: skip
    assert metrics["loss"] == pytest.approx(np.average(by_depth, weights=[1, 0.6, 0.36]), 1e-3)


def test_a_part_of_the_vocabulary_and_the_hidden_states_enter_the_loss_as_stated(rig):
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((64, 96), np.float32)
    row = Packed(np.int32(job(64).prompt), np.arange(64, dtype=np.int32), np.ones(64, bool), hidden)
    loss = HeadLoss(depths=1, variation=1, vocab_size=20)

    @jax.jit
    def run(weights, row):
        model = assemble(rig.runner.setup.config, weights)
        (predicted,), ctx = loss.chains(model, row)
        logits = [model.logits(x, ctx) for x in (row.hidden, predicted)]
        return predicted, logits, loss(model, row), replace(loss, regression=2)(model, row)[0]

    predicted, logits, (total, metrics), regressed = jax.device_get(run(rig.runner.weights, row))
    kept = np.argsort(-softmax(logits[0], axis=1).sum(0))[:20]
    p, q = (softmax(x[1:-1, kept], axis=1) for x in logits)
    assert metrics["loss"] == pytest.approx(np.abs(p - q).sum(1).mean() / 2, 1e-4)
    errors = np.square(predicted - hidden).sum(1) / np.square(hidden).sum(1)
    assert regressed - total == pytest.approx(2 * errors[1:-1].mean(), 1e-4)


def test_text_chats_and_a_batchs_output_are_read(speaker, tmp_path):
    def read(name, text):
        (tmp_path / name).write_text(text)
        with data_file(tmp_path / name, None, None, COLUMNS) as layout:
            reader = ExampleReader(frontend, 16, None)
            found = list(reader.read(layout))
        return [(speaker.llm.detokenize(x.tokens), x.prompt_length) for x in found], reader

    frontend = engine_of(speaker.llm).frontend
    turn = {"prompt_token_ids": [65], "token_ids": [66] * 20}
    rows = [
        turn | {"text": "passed over", "later_turns": [turn | {"token_ids": [67]}]},
        {"line": 2, "error": "the prompt is empty"},
        {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]},
        {"prompt": "1+1", "completion": "=2"},
        {"text": "Words."},
    ]
    found, reader = read("a.jsonl", "\n".join(map(json.dumps, rows)))
    chat = "<|im_start|>Hello<|im_end|><|im_start|>Hi<|im_end|>"
    assert found == [("A" + "B" * 15, 1), (chat, 7), ("1+1=2", 3), ("Words.", 0)]
    assert (reader.truncated, reader.skipped) == (1, 2)
    assert read("a.txt", "One line.\n\nThe next line.")[0] == [
        ("One line.\n\nThe n", 0),
        ("ext line.", 0),
    ]
    with pytest.raises(ValueError, match="line 1: the chat has no answer"):
        read("a.jsonl", json.dumps({"messages": HELLO}))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"token_ids": [1], "later_turns": 3}, "later_turns must be a list"),
        ({"token_ids": [1], "later_turns": [3]}, "must be a JSON object"),
        ({"token_ids": [1], "later_turns": [{}]}, "token ids must be a list"),
        ({"token_ids": "abc"}, "token ids must be a list"),
        ({"messages": HELLO, "chat_template_kwargs": [1]}, "must be a JSON object"),
        ({"messages": 3}, "messages must be a list"),
        ({"messages": [{"content": "a"}]}, "a role"),
        ({"text": 3}, "it has no token_ids"),
    ],
)
def test_a_malformed_row_is_refused_with_its_line(speaker, tmp_path, row, cause):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    reader = ExampleReader(engine_of(speaker.llm).frontend, 16, None)
    with (
        data_file(tmp_path / "a.jsonl", None, None, COLUMNS) as layout,
        pytest.raises(InputError, match=f"line 1: .*{cause}"),
    ):
        list(reader.read(layout))


@pytest.mark.parametrize("error", [TypeError, ValueError])
def test_a_bug_in_reading_is_not_blamed_on_the_data(run, checkpoint, tmp_path, monkeypatch, error):
    monkeypatch.setattr(ExampleReader, "_from_row", Mock(side_effect=error("planted")))
    (tmp_path / "a.jsonl").write_text('{"text": "Words."}')
    flags = "--model", checkpoint("qwen3_5"), "-o", tmp_path / "out"
    code, _, err = run("train", tmp_path / "a.jsonl", *flags)
    assert (code, "Traceback" in err, f"{error.__name__}: planted" in err) == (70, True, True)


def test_answers_to_one_prompt_are_held_out_together():
    examples = [Example([at % 50, *[at] * (2 + at % 9)], 1) for at in range(200)]
    corpus = Corpus(examples, 64)
    seen, unseen = (
        [x for row in rows for x in corpus.examples_of(row)]
        for rows in (corpus.training, corpus.held_out)
    )
    assert sorted(seen + unseen, key=lambda x: x.tokens[1]) == examples
    assert 10 < len(unseen) < 30
    assert not {x.tokens[0] for x in seen} & {x.tokens[0] for x in unseen}
    assert max(sum(x.length for x in row) for row in corpus.training) <= 64


@pytest.fixture
def text(tmp_path):
    (tmp_path / "data.txt").write_text("".join(f"{x} + {x * x}\n" for x in range(200)))
    return tmp_path / "data.txt"


def held_out_losses(out):
    return [float(line.split("held-out loss ")[1].split(",")[0]) for line in out.splitlines()]


ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
SHORT = "--max-length", 64, "--batch-size", 2, "--steps", 30, "--report-every", 10, "--depths", 2


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(run, text, tmp_path, monkeypatch):
    model = write_checkpoint(tmp_path / "model", CONFIGS["qwen3_5"]["text_config"] | ONE_LAYER)
    flags = ["train", text, "--model", model, *SHORT, "-o"]
    code, out, _ = run(*flags, tmp_path / "unbroken")
    losses = held_out_losses(out)
    assert (code, len(losses)) == (0, 4)
    assert (np.diff(losses) < 0).all()

    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")
    command = [sys.executable, "-m", "mtp_jax", *map(str, flags), tmp_path / "broken"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        next(line for line in child.stdout if line.startswith(b"step 10"))
        child.kill()
    assert not (tmp_path / "broken").exists()
    code, _, err = run(*flags, tmp_path / "broken", "--seed", 1)
    assert (code, "begun with another seed" in err) == (2, True)
    state = tmp_path / "broken.training" / "state"
    last_good = {step for step in state.iterdir() if step.name.isdigit()}
    failed = run_with_small_files(*flags, tmp_path / "broken")
    assert (failed.returncode, set(state.iterdir())) == (2, last_good)
    assert failed.stderr.count("\n") == 2, failed.stderr
    _, error = failed.stderr.splitlines()  # The first line describes the data.
    assert error.startswith(f"mtp-jax: error: cannot write {state}: File too large; the same")
    code, out, _ = run(*flags, tmp_path / "broken")
    assert (code, out.startswith("step 0"), held_out_losses(out)[-1]) == (0, False, losses[-1])
    assert tensors_in(tmp_path / "broken") == tensors_in(tmp_path / "unbroken") != tensors_in(model)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("sizes", "depths"),
    [
        pytest.param(ONE_LAYER | {"num_experts": 4}, 1, id="one layer"),
        pytest.param({}, 2, id="four layers"),
    ],
)
def test_a_new_head_for_an_fp8_checkpoint_trains_alike_on_a_mesh(
    run, text, tmp_path, monkeypatch, sizes, depths
):
    config = CONFIGS["qwen3_5_moe"]
    monkeypatch.setitem(CONFIGS, "sized", config | {"text_config": config["text_config"] | sizes})
    model = write_shipped(tmp_path / "model", "sized", fp8=True, head=False)
    losses = []
    for devices in (1, 2):
        flags = "--model", model, *SHORT, "--depths", depths, "--dtype", "float32", "-tp", devices
        code, out, _ = run("train", text, *flags, "-o", tmp_path / str(devices))
        assert code == 0
        losses.append(held_out_losses(out))
    np.testing.assert_allclose(*losses, rtol=0.02)
    assert (np.diff(losses) < 0).all()
    assert engine_of(LLM(tmp_path / "2")).k == "auto"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-length", 100], "multiple of 64"),
        (["--max-length", 4096], "two different examples"),
        (
            ["--loss-vocab-size", 9, "--method", "dflash", "--max-length", 64],
            "only for the MTP head",
        ),
        (["--learning-rate", "nan"], "--learning-rate"),
        (["--text-column", "body"], "no header with the column"),
        (["-o", "."], "exists already"),
    ],
)
def test_a_mistake_is_one_line_and_code_2(run, checkpoint, text, monkeypatch, flags, cause):
    monkeypatch.chdir(text.parent)
    code, _, err = run("train", text, "--model", checkpoint("qwen3_5"), "-o", "out", *flags)
    assert (code, cause in err, err.count("\n")) == (2, True, 1), err
    assert list(text.parent.iterdir()) == [text]
