"""Checkpoints that other libraries quantised load as the models that their tensors define."""

import hashlib
import json
import re
from dataclasses import replace
from itertools import product

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from mtp_jax import LLM, CheckpointError
from mtp_jax.checkpoint.contents import Contents
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.formats import expected_formats, shard_shapes
from mtp_jax.checkpoint.head import export_head, read_head
from mtp_jax.checkpoint.layout import Piece
from mtp_jax.checkpoint.load import Checkpoint, read_weight
from mtp_jax.checkpoint.random_weights import RandomCheckpoint
from mtp_jax.checkpoint.save import as_tensors
from mtp_jax.checkpoint.tensors import array_tensor
from mtp_jax.model.network import weight_shapes
from mtp_jax.model.sharding import shard_indices
from mtp_jax.ops import Numerics
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.selfcheck import cases, checks
from mtp_jax.ops.selfcheck.inputs import noise
from mtp_jax.quant import dequantize
from mtp_jax.quant.base import QuantizedFormat
from mtp_jax.quant.fp8 import Fp8Format
from mtp_jax.quant.grouped import unpacked
from mtp_jax.quant.integers import Awq, CompressedTensors, Gptq, PlainInt8
from mtp_jax.quant.nvfp4 import Nvfp4Format
from mtp_jax.quant.registry import stored_format
from mtp_jax.quant.storage import size_in_bytes
from testkit.kernels import require_the_kernels
from testkit.quantised_models import (
    CONFIG,
    FIXTURES,
    NAMES,
    fixture,
    mixed,
    module_of,
    original,
    whole_model,
    write_quantised,
)
from testkit.rig import Rig, job, varied
from testkit.tiny import random_tensors, write_checkpoint

DOWN = "model.layers.0.mlp.down_proj"
LAYOUTS = [
    Fp8Format(),
    Fp8Format("channel", "_scale"),
    CompressedTensors(group=128, scale_dtype="bfloat16"),
    Gptq(group=32, scale_dtype="float16"),
    Awq(group=0, scale_dtype="float32"),
    Nvfp4Format(),
    Gptq(code="int8", group=64, scale_dtype="float16"),
    PlainInt8(group=0, scale_dtype="bfloat16"),
]


def checked(folder):
    return Checkpoint.check(folder, read_config(folder), "float32")


def host_arrays(checkpoint, path):
    shape = weight_shapes(checkpoint.config)[path]
    return read_weight(checkpoint.formats[path], shape, checkpoint.pieces[path], checkpoint.tensors)


def decoded(checkpoint):
    return {path: x.decode(host_arrays(checkpoint, path)) for path, x in checkpoint.formats.items()}


def limit_of(name):
    return 0.03 if "fp8" in name else 0.01 if "int8" in name or "mixed" in name else 0.15


def error(values, right):
    return np.linalg.norm(values - right) / np.linalg.norm(right.astype("f4"))


@pytest.mark.parametrize("name", NAMES)
def test_a_format_decodes_to_the_weights_that_were_quantised(tmp_path, name):
    """Rounding to 4 bits leaves an error of 8 to 12%. A zero that is off by one makes it 30%."""
    checkpoint = checked(write_quantised(tmp_path, name))
    limit = limit_of(name)
    tensors = as_tensors(checkpoint.pieces, decoded(checkpoint))
    errors = {key: error(values, original()[key]) for key, values in tensors.items()}
    assert limit / 4 < errors[f"{DOWN}.weight"] < limit
    assert max(errors.values()) < (0.15 if "mixed" in name else limit)

    for native in (False, True):
        resident = size_in_bytes(shard_shapes(checkpoint.config, checkpoint.formats, 1, native))
        assert resident < 1.1 * sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    expected = expected_formats(checkpoint.config, "bfloat16")
    for path in ("layers.0.mlp.down_proj.weight", "layers.1.mlp.experts.gate_up_proj"):
        shape = weight_shapes(checkpoint.config)[path]
        like = [x.abstract(shape) for x in (expected[path], checkpoint.formats[path])]
        assert size_in_bytes(like[0]) == size_in_bytes(like[1])
    assert not isinstance(expected["lm_head.weight"], QuantizedFormat)


@pytest.mark.parametrize("name", NAMES)
def test_a_format_decodes_to_exactly_the_values_that_its_library_reads(tmp_path, name):
    """The libraries round their results to 16 bits."""
    theirs = json.loads((FIXTURES / "dequantised.json").read_text())[name]
    checkpoint = checked(write_quantised(tmp_path, name))
    tensors = as_tensors(checkpoint.pieces, decoded(checkpoint))
    digest = hashlib.sha256()
    for module in sorted(set(map(module_of, fixture(name)[0]))):
        values = tensors[f"{module}.weight"].astype(jax.numpy.dtype(theirs["dtype"]))
        digest.update((values.astype("f4") + 0).tobytes())
    assert digest.hexdigest() == theirs["sha256"]


def test_asymmetric_gptq_with_zero_points_of_0_is_read_as_gptqmodel_reads_it():
    arrays = load_file(FIXTURES / "gptqmodel.safetensors")
    tensors = {key: array_tensor(key, array) for key, array in arrays.items()}
    weight_format = stored_format("matrix.weight", 128, tensors)
    read = read_weight(weight_format, (32, 128), [Piece("matrix.weight", (32, 128))], tensors)
    assert set(read["zeros"].ravel()) == set(range(16))
    np.testing.assert_array_equal(weight_format.decode(read).astype("f2"), arrays["values"])
    packed = weight_format.pack(
        "matrix.weight", unpacked(read["codes"]), read["scales"], read["zeros"]
    )
    np.testing.assert_array_equal(packed["matrix.qzeros"], arrays["matrix.qzeros"])


def gptq_with_zeros(folder, word):
    tensors, settings = fixture("gptq")
    stored = np.array(word, np.uint32).view(np.int32)
    tensors |= {key: np.full_like(x, stored) for key, x in tensors.items() if "qzeros" in key}
    return write_checkpoint(
        folder, CONFIG | {"quantization_config": settings}, whole_model(tensors)
    )


def test_symmetric_gptq_may_store_its_zero_point_as_it_is_as_qwen_does(tmp_path):
    usual = checked(write_quantised(tmp_path / "usual", "gptq"))
    qwens = checked(gptq_with_zeros(tmp_path / "qwen", 0x88888888))
    np.testing.assert_equal(decoded(qwens), decoded(usual))
    weight_format = usual.formats["layers.0.mlp.down_proj.weight"]
    for checkpoint, word in [(usual, 0x77777777), (qwens, 0x88888888)]:
        written = weight_format.encode("new.weight", np.ones((8, 64), "f4"), checkpoint.tensors)
        assert written["new.qzeros"].view(np.uint32).tolist() == [[word]]
    with pytest.raises(CheckpointError, match=r"declares symmetric weights, but .*qzeros holds"):
        LLM(gptq_with_zeros(tmp_path / "neither", 0x77787777))


@pytest.mark.parametrize("name", NAMES)
def test_a_format_writes_the_tensors_that_its_library_does(tmp_path, name):
    checkpoint = checked(write_quantised(tmp_path, name))
    path = "layers.0.mlp.down_proj.weight"
    weight_format = checkpoint.formats[path]
    values = original()[f"{DOWN}.weight"].astype("f4")
    written = weight_format.encode(f"{DOWN}.weight", values, checkpoint.tensors)
    theirs = {key: x for key, x in fixture(name)[0].items() if key.startswith(DOWN)}
    theirs.pop(f"{DOWN}.input_scale", None)
    shapes = [{key: (x.shape, x.dtype) for key, x in one.items()} for one in (written, theirs)]
    assert shapes[0] == shapes[1]
    tensors = {key: array_tensor(key, array) for key, array in written.items()}
    arrays = read_weight(weight_format, values.shape, checkpoint.pieces[path], tensors)
    assert error(weight_format.decode(arrays), values) < limit_of(name)


@pytest.fixture(scope="module")
def mixed_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("mixed"), CONFIG, mixed())


def test_each_devices_shard_holds_its_part_of_the_weight(mixed_folder):
    """With four devices, the edges of the shards fall inside groups."""
    checkpoint = checked(mixed_folder)
    config = checkpoint.config
    for path, weight_format in checkpoint.formats.items():
        if not isinstance(weight_format, QuantizedFormat) or path.startswith("mtp."):
            continue
        arrays = host_arrays(checkpoint, path)
        whole = weight_format.decode(arrays)
        sizes = 1, 2 if ".experts." in path else 4
        for devices, held in product(sizes, {weight_format, weight_format.for_native()}):
            indices = shard_indices(path, whole.shape, config, devices - 1, devices)
            like = held.abstract(tuple(map(len, indices)), row_run=32)
            shard = jax.jit(dequantize)(weight_format.shard(arrays, indices, like))
            np.testing.assert_array_equal(shard, whole[np.ix_(*indices)], path)


def check_parity_and_the_promise(folder, meant_folder, **options):
    from testkit.reference import Reference

    checkpoint = checked(folder)
    meant = as_tensors(checkpoint.pieces, decoded(checkpoint))
    reference = Reference(write_checkpoint(meant_folder, CONFIG, meant), with_head=False)
    rig = Rig(folder, dtype="float32", **options)
    tokens = job(70).prompt
    np.testing.assert_allclose(rig.llm.logits(tokens), reference.logits(tokens), atol=1e-3)
    # transformers gives the head the first layer's kind of MLP, so here it cannot load this one.
    drafts = [
        llm.draft_logits(tokens, 2) for llm in (rig.llm, Rig(meant_folder, dtype="float32").llm)
    ]
    np.testing.assert_allclose(*drafts, atol=1e-3)
    rig.check([job(60, max_tokens=12, top_p=0.9), job(3, temperature=0)], varied(3), k=3, slots=2)
    return rig


@pytest.mark.slow
def test_a_mixture_of_formats_matches_transformers_and_keeps_the_promise(mixed_folder, tmp_path):
    rig = check_parity_and_the_promise(mixed_folder, tmp_path)
    tokens = job(9).prompt
    before = rig.llm.logits(tokens)
    own = {key: x for key, x in mixed().items() if key.startswith(DOWN)}
    rig.llm.update_weights(own | {f"{DOWN}.weight_scale": -own[f"{DOWN}.weight_scale"]})
    assert not np.allclose(rig.llm.logits(tokens), before)
    rig.llm.update_weights(mixed_folder)
    np.testing.assert_array_equal(rig.llm.logits(tokens), before)


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
def test_each_format_matches_transformers_and_keeps_the_promise(tmp_path, name):
    check_parity_and_the_promise(write_quantised(tmp_path / "ours", name), tmp_path / "meant")


@pytest.mark.thorough
def test_two_devices_and_a_dump_give_the_logits_of_one(run, tmp_path):
    """Tensor parallelism needs more heads than the fixtures have, so these are made here."""
    config = CONFIG | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    tensors = random_tensors(config)
    names = [name for name in tensors if re.search(r"_proj(_qkvz)?[.]weight", name)]
    for name in names:
        values = tensors.pop(name).astype("f4")
        weight_format = (
            Nvfp4Format() if ".experts." in name else LAYOUTS[3 if "attn" in name else 2]
        )
        tensors |= weight_format.encode(name, values, {})
    folder = write_checkpoint(tmp_path / "model", config, tensors)
    tokens = job(9).prompt
    expected = Rig(folder, dtype="float32").llm.logits(tokens)
    sharded = Rig(folder, dtype="float32", tensor_parallel_size=2)
    np.testing.assert_allclose(sharded.llm.logits(tokens), expected, atol=1e-3)
    file = tmp_path / "dump"
    assert run("dump", "--token-ids", tokens, "--out", file, "--model", folder)[0] == 0
    np.testing.assert_array_equal(load_file(file)["logits"], expected)


@pytest.mark.thorough
def test_the_reference_runs_every_format(mixed_folder, tmp_path):
    check_parity_and_the_promise(mixed_folder, tmp_path, kernels="xla")


@pytest.mark.parametrize("kind", LAYOUTS, ids=str)
def test_the_cpp_kernel_matches_the_reference_in_any_batch(kind):
    require_the_kernels()
    native = Kernels(native=True)
    held = kind.for_native()
    rounded = cases.linear_case(230, (150, 1280), held, Numerics(exact=False))
    if kind == Fp8Format():  # The kernel rounds the inputs after their scales, and not before.
        rounded = replace(rounded, tolerance=5e-3)
    for case in (
        cases.linear_case(3, (101, 1152), held, Numerics(exact=True)),
        rounded,
        cases.experts_case(9, 2, (3, 128, 128), held, Numerics(exact=True)),
    ):
        assert checks.check(case, native).fault is None
    program = checks.jitted(case, native).lower(*case.arrays).as_text()
    assert re.search("multiply_(fp8|panels)", program)


@pytest.mark.parametrize("kind", [LAYOUTS[0], LAYOUTS[3]], ids=str)
def test_the_cpp_kernel_takes_inputs_of_any_size_and_passes_on_nan(kind):
    require_the_kernels()
    weight = kind.for_native().example((32, 512), noise)
    sizes = np.array([1, 1e30, 1e-20, 0, 1, 1], np.float32)[:, None]
    x = noise((6, 512)) * sizes
    x[0, :2] = 2 - 2**-20, -4 + 2**-20  # Each rounds to a power of two.
    x[4:, 300] = np.nan, np.inf
    for exact, tolerance in (True, 2e-6), (False, 1e-2):
        out = np.asarray(
            jax.jit(Kernels(native=True).linear, static_argnums=2)(x, weight, Numerics(exact))
        )
        right = x[:4].astype(float) @ np.asarray(jax.jit(dequantize)(weight)).T
        assert (np.abs(out[:4] - right) <= tolerance * np.abs(right).max(1, keepdims=True)).all()
        assert not np.isfinite(out[4:]).any()


def test_a_trained_head_is_exported_in_the_formats_that_it_had(mixed_folder, tmp_path):
    contents = Contents.of(mixed_folder)
    before = checked(mixed_folder)
    head = {path: -values for path, values in read_head(contents, before.config).items()}
    export_head(contents, before.config, head, tmp_path / "tuned")
    after = checked(tmp_path / "tuned")
    assert after.formats == before.formats
    exported = read_head(Contents.of(tmp_path / "tuned"), after.config)
    assert max(error(exported[path], values) for path, values in head.items()) < 0.15


@pytest.mark.parametrize("name", ["int4-asymmetric", "int8", "nvfp4", "fp8-channel"])
@pytest.mark.parametrize("native", [False, True])
def test_dummy_weights_have_the_configs_format_and_the_usual_spread(tmp_path, name, native):
    config = read_config(write_quantised(tmp_path, name))
    source = RandomCheckpoint(config, "bfloat16")
    path = "layers.0.linear_attn.in_proj_qkv.weight"
    weight = next(weight for key, weight in source.weights(None, native) if key == path)
    assert source.formats[path].label == checked(tmp_path).formats[path].label
    assert float(dequantize(weight).std()) == pytest.approx(128**-0.5, rel=0.1)


def weights_of(**changes):
    return {"config_groups": {"one": {"targets": ["Linear"], "weights": {"num_bits": 4} | changes}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("int4", {"transform_config": {"config_groups": {"R1": {}}}}, "rotations"),
        ("int4", weights_of(actorder="group"), "activation order by group"),
        ("int4", weights_of(num_bits=6), "int weights of 6 bits"),
        ("int4", weights_of(type="float", group_size=32), "MXFP4"),
        ("int4", weights_of(group_size="128"), "a group_size of '128'"),
        ("int4", {"ignore": ["re:("]}, "bad pattern"),
        ("gptq", {"desc_act": True}, "activation order by group"),
        ("gptq", {"bits": 3}, "int weights of 3 bits"),
        ("gptq", {"dynamic": {"+:.*mlp": {"bits": 2}}}, "int weights of 2 bits"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "gptq_v2"),
        ("auto-round", {"extra_config": {"mtp.fc": {"bits": 2}}}, "int weights of 2 bits"),
        ("auto-round", {"packing_format": "auto_round:gptqmodel"}, "auto_round:gptqmodel"),
        (
            "awq",
            {"quant_method": "fp8", "weight_block_size": [64, 64]},
            "FP8 in blocks of .64, 64.",
        ),
        ("awq", {"bits": 8}, "int weights of 8 bits"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
    ],
)
def test_what_is_not_supported_is_refused_from_the_config(tmp_path, name, changes, message):
    settings = fixture(name)[1] | changes
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": settings}))
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("gptq", "g_idx", lambda x: x[::-1].copy(), "activation order by group"),
        ("gptq", "qweight", lambda x: x[::2].copy(), "has 2 bits"),
        ("gptq", "qzeros", lambda x: np.tile(x, 2), "misshapen"),
        ("awq", "scales", lambda x: x[0], "not a matrix"),
        ("int4", "weight_packed", lambda x: np.tile(x, 3), "misshapen"),
        ("fp8-tensor", "weight", lambda x: (x.view("u1") | 0x7F).view(x.dtype), "holds NaN"),
    ],
)
def test_tensors_that_the_config_hides_are_refused(tmp_path, name, tensor, change, message):
    tensors = whole_model(fixture(name)[0])
    tensors[f"{DOWN}.{tensor}"] = change(tensors[f"{DOWN}.{tensor}"])
    with pytest.raises(CheckpointError, match=message):
        LLM(write_checkpoint(tmp_path, CONFIG, tensors))
