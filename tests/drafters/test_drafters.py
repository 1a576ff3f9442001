"""Drafters: what they are shown, and that none can change an output."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_jax import LLM, Draft, DraftContext, Drafter, MtpDrafter, NgramDrafter, Observed
from mtp_jax.model.sharding import AXIS
from testkit.rig import Job, Rig, job
from testkit.tiny import CONFIGS, random_tensors, write_checkpoint

pytestmark = pytest.mark.usefixtures("padded")
FEW = dict.fromkeys(range(3), 30.0)  # A bias under which text repeats itself.


def looked_up(tokens, least=1, most=4):
    for length in range(most, least - 1, -1):
        for at in range(len(tokens) - 1, length - 1, -1):
            if tokens[at - length : at] == tokens[-length:]:
                return tokens[at]
    return tokens[-1]


def unused(*arguments):
    raise AssertionError("prompt lookup needs nothing of the model")


@jax.jit
def ngram_guess(tokens, count, last):
    drafter = NgramDrafter(5, 2, window=64)
    state = drafter.initial_state(4, 1)[None]
    hidden = jnp.zeros((1, len(tokens), 1))
    start = jnp.zeros(1, jnp.int32)
    state = drafter.observe(None, state, Observed(tokens[None], hidden, start, count[None]))
    context = DraftContext(last[None], hidden[:, 0], count[None], jnp.int32(0), *[unused] * 5)
    return drafter.draft(None, state, context).guess[0]


@settings(max_examples=200)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=80))
def test_prompt_lookup_takes_the_longest_and_latest_match(tokens):
    padded = np.array(tokens[:-1] + [0] * (81 - len(tokens)))
    assert ngram_guess(padded, len(tokens) - 1, tokens[-1]) == looked_up(tokens[-64:], 2, 5)


def against(rig, other, jobs, **engine):
    """Run the jobs on the other rig, and check them against this one's references."""
    for one in jobs:
        rig.reference(one)
    other.references = rig.references
    return other.check(jobs, k=2, blocks=8, **engine)


@pytest.mark.slow
def test_a_drafters_state_follows_its_request_with_no_head(rig, tmp_path):
    """Through packed prefills, reused slots, hits in the prefix cache and preemptions."""
    tensors = random_tensors(CONFIGS["qwen3_next"])
    tensors = {name: x for name, x in tensors.items() if not name.startswith("mtp.")}
    folder = write_checkpoint(tmp_path, CONFIGS["qwen3_next"], tensors)
    other = Rig(folder, dtype="float32", speculative_config={"method": "ngram"})
    text = np.random.default_rng(0).integers(3, size=200).tolist()
    params = job(1, max_tokens=70, logit_bias=FEW, trace=True).params
    jobs = [
        Job(text[start:end], params)
        for start, end in [(0, 140), (0, 130), (9, 70), (0, 131), (5, 6)]
    ]
    outputs = against(rig, other, jobs, slots=3, pages=6, snapshots=4)
    assert other.preemptions
    assert other.llm.stats().cached_tokens
    for one, out in zip(jobs, outputs, strict=True):
        assert any(step.accepted for step in out.steps)
        for step in out.steps:
            known = one.prompt + out.token_ids[: step.position]
            first = looked_up(known)
            assert step.drafts == [first, looked_up([*known, first])]


class Wild(Drafter):
    """Feeds NaN to the MTP head, and guesses ids or logits that are far out of range."""

    def __init__(self, logits):
        self.logits = logits
        self.params = np.array([np.nan, -5, 1e30, -np.inf, 272, 1], "f4")

    def draft(self, params, state, context):
        values = params[(context.position + context.depth) % len(params)]
        hidden = context.head(values, context.hidden * jnp.nan)
        wild = jnp.where(jnp.arange(272) % 2, values[:, None], context.logits(hidden))
        return Draft(wild if self.logits else values, hidden)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("logits", "options"), [(True, {}), (False, {}), (False, {"tensor_parallel_size": 2})]
)
def test_no_drafter_changes_the_output(rig, logits, options):
    class Unruly(Wild):
        """Also guesses differently on each device."""

        def draft(self, params, state, context):
            return super().draft(params + jax.lax.axis_index(AXIS), state, context)

    plain = Rig(rig.folder, dtype="float32", **options) if options else rig
    drafter = (Unruly if options else Wild)(logits)
    other = Rig(rig.folder, dtype="float32", drafter=drafter, **options)
    jobs = [job(62, max_tokens=30, logit_bias=FEW, trace=True), job(3, frequency_penalty=1.0)]
    out, _ = against(plain, other, jobs)
    assert {token for step in out.steps for token in step.drafts} <= set(range(272))
    assert logits or any(step.accepted for step in out.steps)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda x: x.token, "must return a Draft"),
        (lambda x: Draft(x.hidden), "ids of shape"),
        (lambda x: Draft(x.token, hidden=x.token), "hidden must keep its shape"),
        (lambda x: Draft(x.token, state=x.token), "state must keep its shape"),
    ],
)
def test_a_draft_of_the_wrong_form_is_refused(rig, result, cause):
    class Wrong(Drafter):
        def draft(self, params, state, context):
            return result(context)

    runner = Rig(rig.folder, drafter=Wrong()).runner
    with pytest.raises(ValueError, match=cause):
        runner.decode(runner.decode_batch([], 1, {}))


def test_bad_drafters_are_refused_before_loading(rig, run):
    class Worded(MtpDrafter):
        params = "weights.npz"

    for options, cause in [
        ({"drafter": MtpDrafter}, "an instance of Drafter"),
        ({"drafter": Worded()}, "a pytree of arrays"),
        ({"drafter": MtpDrafter(), "speculative_config": {"method": "ngram"}}, "give either"),
    ]:
        with pytest.raises(ValueError, match=cause):
            LLM(rig.folder, **options)
    code, _, err = run("generate", "a", "--drafter", "mtp_jax:Missing")
    assert (code, "cannot import" in err) == (2, True)
    assert run("plan", "--gpu", "h100", "--drafter", "mtp_jax:NgramDrafter")[0] == 0
