"""The model types `llama` and `qwen3`. test_parity.py compares them with transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from mtp_jax import LLM, CheckpointError, SamplingParams, verify
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.checkpoint.save import as_tensors
from mtp_jax.engine.options import Options
from mtp_jax.limits import BLOCK
from mtp_jax.llm import engine_of
from mtp_jax.text.frontend import Frontend
from mtp_jax.tools.plan.cards import CARDS
from mtp_jax.tools.plan.plan import capacity_on
from testkit import PUBLISHED
from testkit.faults import generated
from testkit.rig import Job, Rig, job, varied
from testkit.tiny import CONFIGS, END_OF_TEXT, TURN_END, random_tensors, write_checkpoint

LLAMA = CONFIGS["llama"]


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"sliding_window": 128}, "sliding_window"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type.*linear"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ("llama", {"architectures": ["LlamaForCausalLMEagle3"]}, "architectures.*Eagle3"),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"attn_output_gate": True}, "attn_output_gate"),
        ("qwen3", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ("qwen3", {"architectures": ["DFlashDraftModel"]}, "architectures.*DFlash"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, kind, change, cause):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[kind] | change))
    with pytest.raises(CheckpointError, match=cause):
        read_config(tmp_path)


def test_qwen3_8b_has_its_published_size_and_a_head_only_if_one_is_asked_for():
    def footprint(**options):
        return capacity_on(CARDS["h100"], Options(PUBLISHED / "Qwen3-8B-Base", **options)).footprint

    assert round(sum(x.size for x in footprint().weights.values()) / 1e9, 1) == 8.2
    assert (footprint().choices("auto"), footprint(num_speculative_tokens=2).choices(2)) == (
        (0,),
        (2,),
    )


def test_plan_says_if_the_kernels_cannot_run_a_model(run, checkpoint):
    code, out, err = run("plan", "--model", checkpoint("qwen3"), "--gpu", "h100")
    assert (code, "Kernels: xla" in out, "only with --kernels xla" in err) == (0, True, True)


def test_gains_are_loaded_and_saved_exactly_and_an_old_table_of_rope_is_passed_over(tmp_path):
    tensors = random_tensors(LLAMA)
    tensors["model.norm.weight"] = np.geomspace(2**-16, 300, 96).astype("bfloat16")
    tensors["model.norm.weight"][::2] *= -1
    table = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)}
    write_checkpoint(tmp_path, LLAMA, tensors | table)
    source = Checkpoint.check(tmp_path, read_config(tmp_path), "float32")
    saved = as_tensors(source.pieces, dict(source.weights(None)))
    np.testing.assert_array_equal(
        saved["model.norm.weight"], tensors["model.norm.weight"].astype("f4")
    )


def test_a_llama_ends_only_at_its_own_end_tokens(checkpoint):
    assert Frontend(checkpoint("llama"), 272).end_tokens == {END_OF_TEXT}
    assert Frontend(checkpoint("qwen3"), 272).end_tokens == {END_OF_TEXT, TURN_END}


def test_a_cpus_pool_has_room_for_a_full_batch_of_short_chats(tmp_path):
    sizes = {"num_hidden_layers": 40, "num_key_value_heads": 3, "head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | sizes))
    assert LLM(tmp_path, load_format="dummy", max_num_seqs=64).stats().pages * BLOCK > 64 * 500


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("llama", "float32"), pytest.param("qwen3", "bfloat16", marks=pytest.mark.slow)],
)
def test_the_promise_holds_and_a_prompt_resumes_at_any_block_with_the_same_drafts(
    rigs, kind, dtype
):
    rig = rigs(kind, dtype)
    first = job(250, max_tokens=20, trace=True)
    jobs = [first, job(60, max_tokens=70, temperature=0), job(3, top_p=0.9)]
    with rig.decoding_padded_to(4), rig.prefill_padded_to(8):
        rig.check(jobs, varied(3), k=3, pages=6)
        assert rig.preemptions
        text = first.prompt + rig.reference(first).outputs[0].token_ids
        later = [Job([*text[:length], 0], first.params) for length in (64, 150, 192, 260)]
        cold = [rig.check([one], k=3)[0] for one in later]
        rig.reset(k=3, snapshots=32)
        for name, one in enumerate([first, *later]):
            rig.add(str(name), one)
            rig.finish()
    warm = [rig.latest[name] for name in "1234"]
    assert [result.num_cached_tokens for result in warm] == [64, 128, 192, 256]
    assert [result.outputs[0] for result in warm] == cold


def test_by_default_there_is_a_snapshot_for_every_page(checkpoint):
    engine = engine_of(LLM(checkpoint("qwen3")))
    assert engine.capacity.snapshots == engine.capacity.pages
    assert not engine._loop.scheduler._recurrent


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3"])
def test_on_a_mesh_and_after_new_weights(rigs, kind, tmp_path):
    whole = rigs(kind, "float32")
    whole.reset()
    other = {name: x[::-1].copy() for name, x in random_tensors(CONFIGS[kind]).items()}
    sharded = Rig(
        write_checkpoint(tmp_path, CONFIGS[kind], other), dtype="float32", tensor_parallel_size=2
    )
    sharded.llm.update_weights(whole.folder)
    tokens = job(60).prompt
    with whole.prefill_padded_to(8):
        np.testing.assert_allclose(sharded.llm.logits(tokens), whole.llm.logits(tokens), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama"])
def test_verify_passes_its_output_and_names_a_gain_to_which_1_was_added(rigs, kind):
    rig = rigs(kind, "float32")
    prompts = [job(9, salt).prompt for salt in range(4)]
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    gains = {name: x + 1 for name, x in random_tensors(LLAMA).items() if "norm" in name}
    with rig.decoding_padded_to(4), rig.prefill_padded_to(8):
        rig.reset()
        honest = generated(rig.llm, prompts, params)
        rig.llm.update_weights(gains)
        faulty = generated(rig.llm, prompts, params)
        rig.llm.update_weights(rig.folder)
    reports = [verify(x, rig.folder, engine_dtype="float32", **rig.sizes) for x in (honest, faulty)]
    assert [report["verdict"] for report in reports] == ["exact", "corrupted"]
    assert "with a gain of 1 + weight" in reports[1]["diagnosis"][0]["evidence"]


@pytest.mark.slow
def test_a_new_head_is_trained_declared_and_drafts(run, tmp_path):
    config = {key: value for key, value in LLAMA.items() if "mtp" not in key}
    tensors = {name: x for name, x in random_tensors(LLAMA).items() if "mtp" not in name}
    model = write_checkpoint(tmp_path / "model", config, tensors)
    (tmp_path / "data.txt").write_text("".join(f"{x} + {x * x}\n" for x in range(200)))
    flags = (
        "--max-length",
        64,
        "--batch-size",
        2,
        "--steps",
        10,
        "--depths",
        1,
        "--loss-vocab-size",
        64,
    )
    code, _, err = run(
        "train", tmp_path / "data.txt", "--model", model, *flags, "-o", tmp_path / "new"
    )
    assert code == 0, err
    assert (read_config(model).expects_head, read_config(tmp_path / "new").expects_head) == (
        False,
        True,
    )
    gain = load_file(tmp_path / "new" / "model.safetensors")["mtp.pre_fc_norm_hidden.weight"]
    np.testing.assert_allclose(gain.astype("f4"), 1, atol=0.05)
    assert (engine_of(LLM(model)).k, engine_of(LLM(tmp_path / "new")).k) == (0, "auto")
