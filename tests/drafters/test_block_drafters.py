"""Block drafters: none can change an output, and their cache follows its request."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax import LLM, BlockDrafter, InputError
from mtp_jax.drafters.auto import block_choices
from mtp_jax.drafters.dflash.config import parse_dflash_config
from mtp_jax.engine.build import build_scorer
from mtp_jax.engine.options import Options
from mtp_jax.engine.programs import jitted
from mtp_jax.model.network import assemble
from mtp_jax.ops import Numerics, attention, xla_gpu
from mtp_jax.ops.attention import Pages, Span
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.selfcheck.native import cpu_kernels
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.sweep.analysis import our_acceptance
from mtp_jax.quant import LayerIndex
from mtp_jax.training.block_loss import BlockLoss, Models
from mtp_jax.training.head_loss import Packed
from testkit.dflash_models import MIXED, SLIDING, settings, write_drafter
from testkit.rig import Job, Rig, compilations, job

pytestmark = pytest.mark.usefixtures("padded")
FEW = dict.fromkeys(range(2), 30.0)  # A bias under which a random drafter is sometimes right.
SHARED = job(140).prompt
JOBS = [
    Job(SHARED, job(1, max_tokens=80, logit_bias=FEW, trace=True).params),
    Job(SHARED[:130], job(2, max_tokens=90, temperature=0, trace=True).params),
    job(61, max_tokens=40, logit_bias=FEW, frequency_penalty=0.1, trace=True),
    job(9, max_tokens=30, structured_outputs={"regex": "[ab]{20}"}, ignore_eos=False),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "published", "k", "options"),
    [
        ("qwen3_next", "float32", settings("dflash", block_size=16, **MIXED), 15, {}),
        (
            "qwen3_5_moe",
            "bfloat16",
            settings("dflash2", 4, (0, 2), is_causal=False, **MIXED),
            7,
            {},
        ),
        (
            "broad.fp8",
            "bfloat16",
            settings("dflash2", hidden_size=192),
            3,
            {"tensor_parallel_size": 2},
        ),
    ],
    ids=["DFlash", "DFlash 2", "FP8 on a mesh"],
)
def test_the_output_is_that_with_no_drafter(
    rigs, checkpoint, tmp_path, kind, dtype, published, k, options
):
    """In a batch, after a hit in the prefix cache and after a preemption. So are the drafts."""
    plain = Rig(checkpoint(kind), dtype=dtype, **options) if options else rigs(kind, dtype)
    config = write_drafter(tmp_path / "drafter", published) | {"num_speculative_tokens": k}
    rig = Rig(plain.folder, dtype=dtype, speculative_config=config, **options)
    for one in JOBS:
        plain.reference(one)
    rig.references = plain.references
    cold = rig.check(JOBS, k=k, blocks=8)
    scripted = rig.check(
        JOBS, lambda done: k if done < 2 else done % (k + 1), k=k, blocks=8
    )  # A random drafter is seldom right.
    assert max(step.accepted for out in scripted[:3] for step in out.steps) == k

    cached = rig.llm.stats().cached_tokens
    warm = rig.check(JOBS, k=k, blocks=8, slots=1, snapshots=8)
    assert rig.llm.stats().cached_tokens > cached
    assert [out.steps for out in warm] == [out.steps for out in cold]
    # Each starts with three pages, and the first soon needs a fourth.
    crowded = rig.check(JOBS, k=k, blocks=8, pages=6)
    assert rig.preemptions
    assert [out.steps for out in crowded] == [out.steps for out in cold]


class Wild(BlockDrafter):
    """Fills its cache with NaN, checks what it is shown, and guesses ids far out of range."""

    target_layer_ids = (1,)
    cache_shape = (1, 1, 32)

    def initial_state(self, vocab_size, hidden_size):
        return jnp.zeros(())

    def observe(self, params, state, seen):
        return state + jnp.abs(seen.layers).sum((1, 2, 3))

    def keys_values(self, params, context):
        return [(context.layers[:, :, :32] * jnp.nan,) * 2]

    def draft_block(self, params, state, context):
        x = jnp.ones((len(context.token), context.k + 1, 1, 32))
        attended = context.attend(0, x, x, x * jnp.inf, causal=False, window=3)[:, 1:, 0, 0]
        far = jnp.sign(state[:, None]) * 1e9
        return jnp.where(jnp.arange(context.k) % 2, attended, far).astype(int)


@pytest.mark.slow
def test_no_block_drafter_changes_the_output(rig):
    other = Rig(rig.folder, dtype="float32", drafter=Wild(), num_speculative_tokens=9)
    for one in JOBS:
        rig.reference(one)
    other.references = rig.references
    out, *_ = other.check(JOBS, k=9, blocks=8)
    assert {step.drafts[0] for step in out.steps} == {271}


@pytest.mark.parametrize("span", [Span(69, 0), Span(69, 7), Span(None, 7), Span(2, 2)], ids=str)
def test_each_backend_attends_over_a_span(span):
    rng = np.random.default_rng(0)
    keys, values = (jnp.asarray(rng.normal(size=(4, 1, 2, 64, 64)), jnp.bfloat16) for _ in "kv")
    q = jnp.asarray(rng.normal(size=(2, 8, 4, 64)) / 8, jnp.bfloat16).astype(jnp.float32)
    tables = np.array([[2, 1, 3], [3, 0, 0]], np.int32)
    starts = np.array([125, 1], np.int32)
    expected = np.zeros(q.shape)
    for row, at, head in np.ndindex(q.shape[:3]):
        position = starts[row] + at
        first = 0 if span.behind is None else max(position - span.behind, 0)
        seen = slice(first, min(position + span.ahead + 1, starts[row] + 8))
        k, v = (
            np.array(x, "f4")[tables[row], 0, head // 2].reshape(-1, 64)[seen]
            for x in (keys, values)
        )
        weights = np.exp(k @ np.array(q[row, at, head]))
        expected[row, at, head] = weights @ v / weights.sum()
    pages = Pages(*(x.view(jnp.uint16) for x in (keys, values)))
    arguments = q, pages, LayerIndex.of(0), *map(jnp.asarray, (tables, starts, [8, 8]))
    backends = [attention.paged_attention, xla_gpu.paged_attention, cpu_kernels().paged_attention]
    if jax.__version_info__ >= (0, 11, 2):
        backends = [Kernels(frozenset({"paged_attention"})).paged_attention]
    for attend in backends:
        found = attend(*arguments, 0, Numerics(exact=True), span)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.hopper
@pytest.mark.parametrize("span", [Span(69, 7), Span(2, 0)], ids=str)
def test_the_pallas_kernel_attends_over_a_span(span):
    assert jax.__version_info__ >= (0, 11, 2)
    test_each_backend_attends_over_a_span(span)


@pytest.mark.slow
def test_training_and_sweep_see_the_drafts_that_the_engine_makes(rig, tmp_path):
    published = settings("dflash2", is_causal=False, **MIXED)
    config = write_drafter(tmp_path / "drafter", published) | {"num_speculative_tokens": 7}
    options = {"dtype": "float32", "speculative_config": config, **rig.sizes}
    scorer = build_scorer(Options(rig.folder, **options))
    drafter = scorer.setup.drafting.drafter
    tokens = job(100).prompt

    def with_layers(blocks, batch):
        return scorer.run(jitted.prefill_with_layers, batch)

    # The same example twice in a row, of which the second must not see the first.
    (states,) = scorer.hidden_states([scorer.place(tokens)], [0], with_layers)
    twice = (np.concatenate([x, x]) for x in (tokens, np.arange(100), np.ones(100, bool), states))
    params = jax.tree.map(lambda x: x.astype("f4"), scorer.weights["drafter"])
    models = Models(assemble(scorer.setup.config, scorer.weights), params)
    row = Packed(*map(jnp.asarray, twice))
    outputs, ctx = BlockLoss(drafter.config).outputs(models, row, jnp.array([109, 190]))
    for hidden, length in zip(outputs, (10, 91), strict=True):
        expected = np.sort(np.argsort(models.target.logits(hidden, ctx))[:, -16:])
        candidates = np.nonzero(np.isfinite(scorer.draft_logits(tokens[:length], 7)))[1]
        assert candidates.tolist() == expected.ravel().tolist()


@pytest.mark.thorough
def test_sweep_replays_the_acceptance_of_the_demos_drafter():
    options = {"speculative_config": {"method": "dflash", "num_speculative_tokens": 7}}
    options |= {"dtype": "float32", "max_model_len": 512, "max_num_seqs": 1}
    llm = LLM(**options)
    params = replace(job(1).params, temperature=0, max_tokens=60, trace=True)
    (result,) = llm.chat([{"role": "user", "content": "Close the file."}], params)
    (out,) = result.outputs
    text = Output("a", result.prompt_token_ids, out.token_ids, params)
    replayed = our_acceptance(build_scorer(Options(**options)), [text], 7)
    accepted = [step.accepted for step in out.steps if step.position + 7 <= 60]
    assert (replayed.steps, replayed.per_step) == (len(accepted), pytest.approx(np.mean(accepted)))
    assert replayed.per_step > 0.5


def test_auto_tries_blocks_of_several_lengths():
    assert [block_choices(most) for most in (15, 7, 5, 1)] == [
        *[(0, 3, 7, 15), (0, 3, 7)],
        *[(0, 3, 5), (0, 1)],
    ]


def own(**keys):
    return {"dflash_config": settings("dflash")["dflash_config"] | keys}


@pytest.mark.parametrize(
    ("change", "windows", "causal"),
    [
        (own(sample_from_anchor=False), (None, None), (False, False)),
        (own(causal=True), (None, None), (True, True)),
        (own(causal=False) | MIXED, (70, None), (False, False)),
        (own(use_swa=True, swa_window_size=9), (9, 9), (False, False)),
        (own(use_swa=True) | SLIDING, (70, 70), (False, False)),
        (own(use_swa=True, swa_window_size=9) | MIXED, (9, None), (True, False)),
        ({"use_sliding_window": True, "max_window_layers": 1}, (None, 4096), (False, True)),
    ],
    ids=range(7),
)
def test_windows_and_causality_are_those_of_vllm_and_of_the_authors(change, windows, causal):
    config = parse_dflash_config(settings("dflash") | change)
    assert (config.windows, config.causal) == (windows, causal)


def test_a_mask_embedding_in_a_file_of_its_own_is_refused(rig, tmp_path):
    config = write_drafter(tmp_path / "drafter", settings("dflash"))
    (tmp_path / "drafter" / "mask_embedding.pt").touch()
    with pytest.raises(InputError, match=r"mask_embedding\.pt"):
        LLM(rig.folder, speculative_config=config)


@pytest.mark.slow
def test_closing_an_engine_unloads_the_programs_that_no_other_uses(rig, tmp_path):
    config = write_drafter(tmp_path / "drafter", settings("dflash"))
    one = job(9, max_tokens=4)

    def memory_maps():
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    def use_and_close(**options):
        llm = LLM(rig.folder, num_speculative_tokens=2, max_num_seqs=2, **options)
        llm.generate(one.ids, one.params)
        used = memory_maps()
        llm.close()
        return used - memory_maps(), memory_maps()

    (_, first), (freed, second) = (use_and_close(speculative_config=config) for _ in range(2))
    assert second - first < 100 < freed
    stays = LLM(rig.folder, num_speculative_tokens=2, max_num_seqs=2)
    use_and_close()
    with compilations() as events:
        stays.generate(one.ids, one.params)
    assert events == []


@pytest.mark.parametrize(
    ("change", "k", "cause"),
    [
        ({"hidden_size": 128}, 1, "another target: its hidden_size is 128, not 96"),
        ({"vocab_size": 300}, 1, "its vocab_size is 300, not 272"),
        ({"num_target_layers": 64}, 1, "its num_target_layers is 64, not 2"),
        ({"architectures": ["Qwen3ForCausalLM"]}, 1, "architectures"),
        ({"attention_bias": True}, 1, "attention_bias"),
        ({"intermediate_size": 32}, 1, r"gate_proj.weight must be floats of shape \(32, 96\)"),
        ({"num_hidden_layers": 3}, 1, "lacks the tensor layers.2"),
        ({"num_hidden_layers": 1}, 1, "layers.1.*does not use"),
        ({}, 8, "at most 7 drafts"),
        ({}, 16, "from 0 to 15"),
        (own(attention_value_scale=0.5), 1, "attention_value_scale=0.5 is not supported"),
        (own(causal_head=True), 1, "causal_head=True is not supported"),
        (own(markov_rank=8), 1, "unknown key 'markov_rank'"),
        (own(target_layer_ids=[]), 1, "target_layer_ids must name a layer"),
        (own(causal=True) | {"is_causal": False}, 1, "contradict"),
        ({"is_neox_style": False}, 1, "is_neox_style"),
        ({"draft_vocab_size": 128}, 1, "lacks the tensor lm_head"),
        ({"speculators_model_type": "eagle3"}, 1, "speculators_model_type must be one of dflash"),
        (MIXED | {"use_sliding_window": None}, 1, "engines differ"),
    ],
    ids=range(19),
)
def test_a_drafter_that_does_not_fit_is_refused_with_the_cause(rig, tmp_path, change, k, cause):
    config = write_drafter(tmp_path / "drafter", settings("dflash"))
    (tmp_path / "drafter" / "config.json").write_text(json.dumps(settings("dflash") | change))
    with pytest.raises(InputError, match=cause):
        LLM(rig.folder, speculative_config=config, num_speculative_tokens=k)


def test_a_block_of_the_wrong_form_is_refused(rig):
    class Short(BlockDrafter):
        def draft_block(self, params, state, context):
            return context.token

    runner = Rig(rig.folder, drafter=Short()).runner
    with pytest.raises(InputError, match="block must be ids of shape"):
        runner.decode(runner.decode_batch([], 2, {}))


def test_plan_counts_the_drafter_from_its_config_alone(run, rig, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(settings("dflash2", intermediate_size=1 << 20))
    )
    sizes = []
    for config in {"method": "ngram"}, {"method": "dflash", "model": str(tmp_path)}:
        flags = "--speculative-config", json.dumps(config), "--num-gpu-blocks-override", 99
        code, *_ = run(
            "plan", "--gpu", "h100", "--model", rig.folder, *flags, "--json", tmp_path / "a"
        )
        sizes.append(json.loads((tmp_path / "a").read_text())["bytes"])
        assert code == 0
    assert sizes[1]["weights"] - sizes[0]["weights"] == pytest.approx(2 * 6 * 96 << 20, rel=0.01)
    assert (
        sizes[1]["KV pool"] == sizes[0]["KV pool"] * 3 // 2
    )  # Its two layers, and not the head's.


@pytest.mark.slow
def test_train_makes_a_drafter_that_acceptance_compares_with_others(run, rig, tmp_path):
    rows = [
        {"id": at, "prompt_token_ids": [at], "token_ids": job(50, at).prompt} for at in range(9)
    ]
    (data := tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = "--model", rig.folder, "--dtype", "float32"
    recipe = "--method", "dflash", "--max-length", 64, "--block-size", 4, "--batch-size", 2
    code, out, err = run("train", data, "-o", tmp_path / "new", *model, *recipe, "--steps", 30)
    assert code == 0, err
    before, after = (float(line.split("held-out loss ")[1][:6]) for line in out.splitlines())
    assert after < before

    others = "--compare", tmp_path / "new", "--compare", "ngram"
    files = "--json", tmp_path / "all.json", "--rows", tmp_path / "rows.jsonl"
    sampling = "--temperatures", 2, "--max-tokens", 20, "--ignore-eos", "--max-prompts", 4, "-k", 2
    code, out, err = run("acceptance", data, *rig.flags, *others, *files, *sampling)
    assert (code, err, "cost of coupling" in out) == (0, "", True)
    report = json.loads((tmp_path / "all.json").read_text())
    rows = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))
    assert [row["id"] for row in rows] == [0, 2, 4, 6] * 3
    first, *later = (76 / sum(x["coupled"]["steps"] for x in rows[at : at + 4]) for at in (0, 4, 8))
    for drafter, rate in zip(report["compared"], later, strict=True):
        gain = drafter["differences"][0]["tokens_per_step"]
        assert gain["low"] <= gain["value"] == pytest.approx(rate - first)
        (result,) = drafter["results"]
        rejection = result["rejection"]["tokens_per_step"]["value"]
        assert result["cost_of_coupling"]["value"] == pytest.approx(1 - rate / rejection)


@pytest.mark.thorough
def test_coupling_costs_a_greedy_block_nothing_at_any_length(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("Close the file.\nOpen a socket.\nRead a line.\n")
    flags = "--speculative-config", '{"method": "dflash"}', "--max-model-len", 512, "--chat"
    flags += "-k", "2,7", "--temperatures", 0, "--rows", tmp_path / "rows.jsonl"
    code, _, err = run("acceptance", tmp_path / "prompts.txt", *flags)
    assert code == 0, err
    rows = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))
    assert [row["rejection"] for row in rows] == [row["coupled"] for row in rows] != []
