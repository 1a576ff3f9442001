"""Layers are stacked and looped over, whatever pattern their kinds and formats make."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.formats import expected_formats, shard_shapes
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.config import parse_config
from mtp_jax.engine import weights as weight_store
from mtp_jax.engine.batches import decode_batch
from mtp_jax.engine.programs import jitted
from mtp_jax.engine.programs.cache import Cache
from mtp_jax.engine.programs.rows import window_rows
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.programs.state import empty_state
from mtp_jax.model.network import assemble
from mtp_jax.model.stacks import longest_repeat, stacked_shapes
from mtp_jax.ops.kernels import Kernels
from testkit.rig import Rig, chosen_logprobs, job
from testkit.tiny import CONFIGS, FP8_CONFIG, quantised, random_tensors, write_checkpoint

# Layer 0 has a dense MLP and layer 7 an FP8 matrix. Between them is a loop within a loop.
IRREGULAR = CONFIGS["qwen3_next"] | {
    "num_hidden_layers": 8,
    "mlp_only_layers": [0],
    "layer_types": [{"d": "linear_attention", "a": "full_attention"}[kind] for kind in "dddaddad"],
}


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [("ddda" * 12, (4, 12)), ("ddda", (1, 3)), ("da", (1, 1)), ("xdadada", (1, 1)), ("d", (1, 1))],
)
def test_the_longest_repeat_is_found(kinds, expected):
    assert longest_repeat(kinds) == expected


def size(jaxpr):
    return sum(1 + sum(map(size, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)


def test_neither_a_program_nor_its_arguments_grow_with_depth():
    def traced(layers):
        shape = {"num_hidden_layers": layers, "full_attention_interval": 4}
        config = parse_config(CONFIGS["qwen3_next"] | shape)
        weights = stacked_shapes(
            shard_shapes(config, expected_formats(config, "float32"), 1), Kernels()
        )
        state = jax.eval_shape(partial(empty_state, config, "float32", 2, 2, 0))
        setup = Setup(config, "float32", Kernels())
        jaxpr = jitted.decode.trace(setup, weights, state, decode_batch([], 0, {}, 1, 2)).jaxpr
        return size(jaxpr.jaxpr), len(jaxpr.in_avals)

    assert traced(8) == traced(48)


def test_a_large_matrix_is_stacked_only_for_kernels_that_would_not_copy_it():
    matrix = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
    shapes = {"layers.0.up.weight": matrix, "layers.1.up.weight": matrix}
    assert stacked_shapes(shapes, Kernels()) == shapes
    assert stacked_shapes(shapes, Kernels(native=True))["layers.0.up.weight"].layers == (0, 1)


@pytest.fixture(scope="module")
def irregular(tmp_path_factory):
    tensors = random_tensors(IRREGULAR)
    fp8, _ = quantised(tensors)
    tensors |= {name: x for name, x in fp8.items() if "layers.7.linear_attn.out_proj" in name}
    folder = write_checkpoint(tmp_path_factory.mktemp("odd"), IRREGULAR | FP8_CONFIG, tensors)
    return Rig(folder, dtype="float32")


@pytest.mark.slow
@pytest.mark.xdist_group("irregular")
def test_layers_of_mixed_kinds_and_formats_keep_their_own_weights_and_state(irregular):
    stacks = irregular.runner.weights
    assert stacks["layers.0.linear_attn.out_proj.weight"].layers == (0, 1, 2, 4, 5)
    assert stacks["layers.7.linear_attn.out_proj.weight"].layers == (7,)
    one = job(55, max_tokens=20)
    irregular.reset(k=2)
    (out,) = irregular.llm.generate(one.ids, one.params)[0].outputs
    tokens = np.array(one.prompt + out.token_ids)

    source = Checkpoint.check(irregular.folder, read_config(irregular.folder), "float32")
    unstacked = jax.jit(lambda weights: assemble(source.config, weights)(jnp.array(tokens)))
    expected = jax.nn.log_softmax(unstacked(dict(source.weights(None))))
    expected = expected[np.arange(54, 74), tokens[55:]]
    np.testing.assert_allclose(chosen_logprobs(out), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.xdist_group("irregular")
def test_the_loops_that_a_gpu_unrolls_give_the_same_bits(irregular):
    runner = irregular.runner
    setup = runner.setup

    @partial(jax.jit, static_argnums=0, compiler_options=jitted.COMPILER_OPTIONS)
    def forward(unrolled, weights, state):
        rows = window_rows(state.slots.length, jnp.ones(1, int), jnp.ones((1, 1), int), 0, width=3)
        cache, hidden = Cache(setup, rows, state.pages, state.slots.deltanet).run(
            partial(assemble(setup.config, weights).hidden, jnp.arange(3)), unrolled=unrolled
        )
        return hidden, cache.deltanet.windows, cache.pages

    irregular.reset()
    rolled, unrolled = (forward(how, runner.weights, runner.state) for how in (False, True))
    jax.tree.map(np.testing.assert_array_equal, rolled, unrolled)


def test_a_stack_that_an_interrupt_loses_is_stale_in_every_layer():
    paths = ["layers.0.norm.weight", "layers.1.norm.weight"]
    one = jnp.ones(4)
    store = weight_store.WeightStore(
        dict.fromkeys(paths, jax.ShapeDtypeStruct((4,), "f4")), Kernels(), None
    )
    store.replace(paths, [(path, one) for path in paths])
    with (
        mock.patch.object(weight_store, "_write", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        store.replace(paths[:1], [(paths[0], one)])
    store.replace(paths[:1], [(paths[0], one)])
    assert store.stale == {paths[1]}
