"""Files that llama.cpp wrote load as the models that they were made from."""

import json
import shutil
from functools import cache, partial

import gguf
import jax
import numpy as np
import pytest

from mtp_jax import LLM, SamplingParams, verify
from mtp_jax.checkpoint.contents import Contents, list_tensors, weight_files
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.formats import expected_formats, shard_shapes
from mtp_jax.checkpoint.head import export_head, read_head
from mtp_jax.checkpoint.load import Checkpoint, read_weight
from mtp_jax.checkpoint.tensors import array_tensor
from mtp_jax.config import parse_config
from mtp_jax.engine.kernel_selection import gpu_kernels
from mtp_jax.engine.memory.footprint import Footprint
from mtp_jax.errors import InputError
from mtp_jax.model.network import initial_head, weight_shapes
from mtp_jax.model.sharding import shard_indices
from mtp_jax.ops import Numerics
from mtp_jax.ops.kernels import Kernels
from mtp_jax.quant import QuantizedWeight, dequantize
from mtp_jax.quant.ggml import TYPES, GgmlFormat
from mtp_jax.quant.storage import size_in_bytes
from mtp_jax.text.frontend import Frontend
from testkit.gguf_models import CONFIGS, FILES, FIXTURES, TEXTS, VOCAB
from testkit.kernels import require_the_kernels
from testkit.rig import Rig, job, varied
from testkit.tiny import random_tensors


def checked(file):
    return Checkpoint.check(file, read_config(file), "float32")


def host_arrays(checkpoint, path):
    shape = weight_shapes(checkpoint.config)[path]
    return read_weight(checkpoint.formats[path], shape, checkpoint.pieces[path], checkpoint.tensors)


def decoded(checkpoint):
    return {path: x.decode(host_arrays(checkpoint, path)) for path, x in checkpoint.formats.items()}


@cache
def on_the_device(name):
    weights = dict(checked(FILES[name]).weights(None))
    is_weight = lambda node: isinstance(node, QuantizedWeight)  # noqa: E731
    return jax.device_get(jax.jit(partial(jax.tree.map, dequantize, is_leaf=is_weight))(weights))


@pytest.mark.parametrize("name", FILES)
def test_the_config_is_that_of_the_original(name):
    assert read_config(FILES[name]) == parse_config(CONFIGS[name])
    checkpoint = checked(FILES[name])
    assert checkpoint.config.has_head == checkpoint.config.is_recurrent
    assert checkpoint.config.tied_embeddings == (name in ("qwen35", "llama"))
    expected = expected_formats(checkpoint.config, "float32")
    for path, found in checkpoint.formats.items():
        assert expected[path].name == found.name or found.name == "bfloat16"


@pytest.mark.parametrize("name", FILES)
def test_every_weight_is_near_the_one_that_was_converted(name):
    """Rounding to 4 bits leaves an error of 8 to 10%, and a misplaced head one of 50% or more."""
    config = checked(FILES[name]).config
    tensors = {key: array_tensor(key, x) for key, x in random_tensors(CONFIGS[name]).items()}
    tensors = {key: x for key, x in tensors.items() if config.has_head or "mtp." not in key}
    original = Checkpoint.check_part(tensors, config, "float32", weight_shapes(config))
    for path, right in decoded(original).items():
        error = np.linalg.norm(on_the_device(name)[path] - right) / np.linalg.norm(right)
        assert error < (0.11 if right.ndim > 1 and "conv1d" not in path else 1e-6), path


@pytest.mark.parametrize("name", FILES)
def test_the_device_holds_exactly_the_values_that_the_gguf_package_reads(name):
    np.testing.assert_equal(on_the_device(name), decoded(checked(FILES[name])))
    theirs = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for file in weight_files(FILES[name])[::-1]
        for tensor in gguf.GGUFReader(file).tensors
        if len(tensor.shape) > 1
    }
    ours = [x for path, x in on_the_device(name).items() if x.ndim > 1 and len(x) > 1]
    values = (np.sort(np.concatenate(list(map(np.ravel, x)))) for x in (ours, theirs.values()))
    np.testing.assert_array_equal(*values)


def test_the_fixtures_have_every_type():
    found = {x.dtype for file in FILES.values() for x in list_tensors(file).values()}
    assert found == {*TYPES, "Q4_K+Q5_K", "F32", "F16", "BF16"}


@pytest.mark.parametrize("kind", TYPES)
def test_the_kernel_multiplies_by_what_the_gguf_package_reads_from_any_bytes(kind):
    """The scales have either sign, and some are subnormal."""
    require_the_kernels()
    rng = np.random.default_rng(0)
    weight_format = GgmlFormat(kind)
    shape = 37, 768
    blocks = rng.integers(256, size=(37, weight_format.row_bytes(768)), dtype=np.uint8)
    members = blocks.view(TYPES[kind].dtype)
    for scale in {"d", "m"} & set(members.dtype.names):
        members[scale] = rng.normal(0, 1e-4, members.shape)
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]).astype(float)
    whole = list(map(np.arange, shape))
    weight = weight_format.shard({"blocks": blocks}, whole, weight_format.abstract(shape))
    x = rng.normal(size=(29, 768)).astype(np.float32)

    @jax.jit
    def run(weight, x):
        linear = Kernels(native=True).linear
        batches = x, x[:1], x[:2], x[:3], x[:7]
        products = [
            [linear(y, weight, Numerics(exact)) for y in batches] for exact in (True, False)
        ]
        return weight.dequantize(), weight.gather_rows(jax.numpy.array([36, 3])), products

    held, rows, products = jax.device_get(run(weight, x))
    np.testing.assert_array_equal(held, values)
    np.testing.assert_array_equal(rows, values[[36, 3]])
    right = x @ values.T
    for (many, *fewer), tolerance in zip(products, (1e-6, 2e-4), strict=True):
        assert np.linalg.norm(many - right) < tolerance * np.linalg.norm(right)
        for few in fewer:
            np.testing.assert_array_equal(few, many[: len(few)])


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_the_weights_stay_packed(name):
    checkpoint = checked(FILES[name])
    resident = size_in_bytes(shard_shapes(checkpoint.config, checkpoint.formats, 1))
    files = weight_files(FILES[name])
    stored = {x.name: x.n_bytes for file in files for x in gguf.GGUFReader(file).tensors}
    assert resident < 1.05 * sum(stored.values())


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("qwen35", "layers.0.linear_attn.out_proj.weight"),
        ("qwen35", "layers.0.linear_attn.in_proj_qkv.weight"),
        ("qwen35", "layers.0.linear_attn.in_proj_a.weight"),
        ("qwen35", "layers.1.self_attn.o_proj.weight"),
        ("qwen35moe", "layers.0.mlp.experts.gate_up_proj"),
    ],
)
def test_a_devices_shard_holds_its_part_of_the_weight(name, path):
    """With four devices, the edges of the shards fall inside blocks and panels."""
    checkpoint = checked(FILES[name])
    whole = on_the_device(name)[path]
    indices = shard_indices(path, whole.shape, checkpoint.config, 2, 4)
    like = checkpoint.formats[path].abstract(tuple(map(len, indices)))
    shard = checkpoint.formats[path].shard(host_arrays(checkpoint, path), indices, like)
    np.testing.assert_array_equal(jax.jit(dequantize)(shard), whole[np.ix_(*indices)])


@pytest.mark.parametrize("name", FILES)
def test_text_is_tokenised_as_llama_cpp_does_it(name):
    frontend = Frontend(FILES[name], VOCAB)
    tokenizer = frontend.tokenizer
    theirs = json.loads((FIXTURES / "tokenised.json").read_text())[name]
    assert [tokenizer.encode(text, 1000) for text in TEXTS] == theirs
    for text, ids in zip(TEXTS, theirs, strict=True):
        assert "<" in text or tokenizer.decode(ids, skip_special=True) == text
    assert "<think>" not in tokenizer.special_tokens
    assert tokenizer.decode([VOCAB - 1]) == ""
    assert 2 in frontend.end_tokens
    assert frontend.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert frontend.writes_xml_calls == (name != "llama")  # That file has no template.


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("qwen35", {}, marks=pytest.mark.slow),
        pytest.param("qwen35moe", {}, marks=pytest.mark.slow),
        *(pytest.param(name, {}, marks=pytest.mark.thorough) for name in list(FILES)[2:]),
        pytest.param("qwen35moe", {"kernels": "xla"}, marks=pytest.mark.thorough),
        pytest.param("qwen35", {"tensor_parallel_size": 2}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_the_logits_are_those_of_transformers_on_the_same_values(run, tmp_path, name, options):
    from testkit.reference import Reference

    converted = tmp_path / "converted"
    assert run("convert", "--model", FILES[name], "--to", "safetensors", "-o", converted)[0] == 0
    rig = Rig(FILES[name], dtype="float32", **options)
    has_head = rig.runner.setup.config.has_head
    reference = Reference(converted, with_head=has_head)
    tokens = job(70).prompt
    np.testing.assert_allclose(rig.llm.logits(tokens), reference.logits(tokens), atol=1e-3)
    if has_head:
        drafts = reference.draft_logits(tokens, 2)
        np.testing.assert_allclose(rig.llm.draft_logits(tokens, 2), drafts, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param("qwen35moe", "bfloat16", marks=pytest.mark.slow),
        pytest.param("qwen35", "bfloat16", marks=pytest.mark.thorough),
        pytest.param("qwen35", "float32", marks=pytest.mark.thorough),
        pytest.param("qwen3next", "bfloat16", marks=pytest.mark.thorough),
    ],
)
def test_the_promise_holds(name, dtype):
    rig = Rig(FILES[name], dtype=dtype, speculative_config={"draft_vocab_size": 200})
    jobs = [job(70, top_p=0.9), job(3, temperature=0), job(9)]
    with rig.decoding_padded_to(4):
        (first, *_) = rig.check(jobs, k=3, slots=3)
        rig.check(jobs, varied(3), k=3, slots=3)
    (scores,) = rig.llm.score({"prompt_token_ids": jobs[0].prompt + first.token_ids})
    assert scores[-1] == first.logprobs[-1][first.token_ids[-1]].logprob


@pytest.mark.thorough
def test_verify_finds_its_own_output_exact_and_a_changed_one_corrupted():
    llm = LLM(FILES["qwen35"], dtype="float32", max_model_len=128)
    params = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
    prompt = job(9).prompt
    tokens = llm.generate({"prompt_token_ids": prompt}, params)[0].outputs[0].token_ids
    row = {"prompt_token_ids": prompt, "temperature": 0, "ignore_eos": True}
    for ids, verdict in (tokens, "exact"), (tokens[:16] + job(16).prompt, "corrupted"):
        report = verify([row | {"token_ids": ids}], FILES["qwen35"], engine_dtype="float32")
        assert report["verdict"] == verdict


def test_a_gpu_refuses_to_generate_but_scores():
    config = parse_config(CONFIGS["qwen3"] | {"head_dim": 64})
    formats = expected_formats(config, "bfloat16") | {"embed_tokens.weight": GgmlFormat("Q8_0")}
    footprint = Footprint(config, formats, "float32", 1)
    with pytest.raises(InputError, match=r"GGUF.*kernels='xla'"):
        gpu_kernels("auto", footprint, None)
    with pytest.warns(UserWarning, match="XLA backend runs instead"):
        assert gpu_kernels("auto", footprint, None, promise=False) == Kernels(gpu=True)


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "llama"])
def test_a_trained_head_is_written_beside_a_copy_and_replaces_any_other(tmp_path, name):
    config = read_config(FILES[name])
    head = jax.device_get(initial_head(config, 0))
    head = {path: x + 0.25 * (x.ndim == 1) for path, x in head.items()}
    export_head(Contents.of(FILES[name]), config, head, tmp_path / "tuned")
    copy = tmp_path / "tuned" / FILES[name].name
    assert copy.read_bytes() == FILES[name].read_bytes()
    for other in FIXTURES.glob("mtp-*"):
        shutil.copy(other, copy.parent)
    exported = read_head(Contents.of(copy), checked(copy).config)
    for path, values in head.items():
        assert np.linalg.norm(exported[path] - values) < 0.02 * np.linalg.norm(values), path
