"""`mtp-jax acceptance`: its counts are the engine's, and its other rules are the real ones."""

import json

import numpy as np
import pytest
from scipy.special import softmax

from mtp_jax import SamplingParams, Step
from mtp_jax.tools.acceptance.counts import expected_counts, observed_counts
from mtp_jax.tools.acceptance.measure import Trial
from mtp_jax.tools.acceptance.rejection import acceptance_probabilities
from mtp_jax.tools.acceptance.summary import summarise
from testkit.rig import Rig, job

FEW = dict.fromkeys(range(3), 30.0)  # A bias under which a random head is often correct.


def test_the_expectation_given_the_text_is_that_of_real_rejection_sampling():
    rng = np.random.default_rng(0)
    p = np.array([0.7, 0.3])
    q = np.array([[0.4, 0.6], [0.9, 0.1]])
    real = []
    ours = []
    for _ in range(2000):
        text = [0]
        steps = []
        while len(text) < 9:
            steps.append(Step(len(text), [], 0))
            for guess in q:
                draft = rng.choice(2, p=guess)
                if rng.random() > p[draft] / guess[draft]:
                    text.append(int((p - guess).argmax()))
                    break
                text.append(draft)
                steps[-1] = Step(steps[-1].position, [], min(len(text), 9) - steps[-1].position)
            else:
                text.append(rng.choice(2, p=p))
        coming = np.array([*text[1:9], 0])[np.arange(8)[:, None] + np.arange(2)]
        real.append(np.hstack(observed_counts(steps, 9, 2)))
        ours.append(np.hstack(expected_counts(np.minimum(q[np.arange(2), coming] / p[coming], 1))))
    np.testing.assert_allclose(np.mean(ours, 0), np.mean(real, 0), atol=0.06)


def test_intervals_cover_the_truth_though_prompts_differ():
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(60):
        answers = [[Step(1, [], int(x)) for x in rng.random(50) < rate] for rate in rng.random(30)]
        trial = Trial(None, 0, 1, {"coupled": [observed_counts(x, 99, 1) for x in answers]}, 1, 2)
        (result,) = summarise([trial])
        (figure,) = result["coupled"]["conditional"]
        covered += figure["low"] < 0.5 < figure["high"] < figure["low"] + 0.3
    assert covered >= 52
    assert result["speed_up"] == {"value": 2, "low": None, "high": None}


@pytest.mark.slow
def test_an_acceptance_probability_is_the_ratio_of_the_two_distributions(rig):
    one = job(9, max_tokens=6, temperature=0.7, logit_bias=FEW)
    llm = Rig(rig.folder, dtype="float32", logprobs_mode="processed_logprobs").llm
    (answer,) = rig.reference(one).outputs
    ratios = []
    for at, token in enumerate(answer.token_ids[1:], 1):
        known = one.prompt + answer.token_ids[:at]
        p, q = (
            softmax(x[:3] / 0.7)[token]
            for x in (llm.logits(known)[-1], llm.draft_logits(known, 1)[0])
        )
        ratios.append(min(q / p, 1))
    assert min(ratios) < 0.9
    found = acceptance_probabilities(llm, one.ids, one.params, answer, 2)["rejection"]
    np.testing.assert_allclose(found[:, 0], ratios, atol=1e-3)


@pytest.mark.usefixtures("padded")
@pytest.mark.slow
def test_the_command_reports_by_k_temperature_and_category(rig, run, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    odd = "$\\frac{$[red]\x1b"
    rows = [
        {"prompt": "ab" * at, "category": ["code", odd][at % 2], "logit_bias": FEW, "seed": at}
        for at in range(1, 5)
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
    flags = "-k", 2, "--temperatures", "0,1", "--max-tokens", 16, "--json", tmp_path / "json"
    code, out, err = run(
        "acceptance", tmp_path / "in", *rig.flags, *flags, "--plot", tmp_path / "a.png"
    )
    assert (code, "cumulative" in out, "[red]" in out, "\x1b" in out) == (0, True, True, False), err
    assert (tmp_path / "a.png").read_bytes()[1:4] == b"PNG"
    results = json.loads((tmp_path / "json").read_text())["results"]
    assert {(x["category"], x["temperature"], x["prompts"]) for x in results} == {
        (name, temperature, 2 if name else 4)
        for name in (None, "code", odd)
        for temperature in (0, 1)
    }
    greedy, sampled = results[:2]
    assert greedy["coupled"] == greedy["rejection"] == greedy["greedy_drafts"]
    assert sampled["coupled"] != sampled["rejection"]

    rig.reset(k=2, blocks=8)
    params = [SamplingParams(seed=x["seed"], logit_bias=FEW, trace=True) for x in rows]
    answers = rig.llm.generate([x["prompt"] for x in rows], params)
    steps = [step for x in answers for step in x.outputs[0].steps]
    first = np.mean([step.accepted > 0 for step in steps])
    assert sampled["coupled"]["tokens_per_step"]["value"] == 4 * 15 / len(steps)
    assert 0 < first == sampled["coupled"]["conditional"][0]["value"] < 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-k", "0"], "--drafts"),
        (["--temperatures", "hot"], "must be numbers"),
        (["--plot", "a.bmp"], "suffix"),
        (["--json", "in"], "written over"),
        ([], "line 2: the prompt is empty"),
    ],
)
def test_a_mistake_is_one_line_and_code_2(run, checkpoint, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").write_text('{"prompt": "a"}\n{"prompt": ""}')
    code, _, err = run("acceptance", "in", "--model", checkpoint("qwen3_5"), *flags)
    assert (code, cause in err, err.count("\n")) == (2, True, 1), err
