"""What a layer asks of the pass that runs it, answered in the plainest way.

The layers hold the maths that treats each token alone. Whatever sums along an axis or looks at
other tokens goes through a `Pass`. This one sees a whole sequence in float32 and keeps no cache:
it is the specification, and what training differentiates. The engine's passes override it.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_chunk import DeltaInputs, delta_chunk
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.dense import Gated, project
from mtp_jax.ops.experts import Router
from mtp_jax.ops.residual import Residual, SplitK, materialize, rms_norm
from mtp_jax.ops.storage import Matrix, dequantize

einsum = partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)


class Pass:
    """One run of the model over the tokens at `positions`."""

    def __init__(self, positions: Int32[Array, " T"]) -> None:
        self.positions = positions
        self.einsum = einsum

    def tree_sum(self, x: Float32[Array, "*rows n"]) -> Float32[Array, "*rows 1"]:
        return x.sum(-1, keepdims=True)

    def embed(
        self, table: Float[Array, "vocab H"], tokens: Int32[Array, " T"]
    ) -> Float32[Array, "T H"]:
        return table[tokens].astype(jnp.float32)

    def linear(self, x: Float32[Array, "T n"], weight: Matrix) -> Float32[Array, "T m"]:
        return self.einsum("tn,mn->tm", x, dequantize(weight))

    def linears(
        self, x: Float32[Array, "T n"], *weights: Matrix | Gated
    ) -> list[Float32[Array, "T m"]]:
        return [project(x, weight, self.linear) for weight in weights]

    def output(
        self, x: Float32[Array, "T n"], weight: Matrix, gate: Float32[Array, "T 1"] | None
    ) -> Residual:
        """The last matmul of a mixer or an MLP, times the sigmoid of `gate` if there is one."""
        return SplitK(self.linear(x, weight)[None], gate).materialize()

    def norm(
        self, stream: Residual, weight: Float32[Array, " H"], eps: float, for_matmuls: bool
    ) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
        """The stream and its norm, which may come rounded as matmuls would if only they read it."""
        x = materialize(stream)
        return x, rms_norm(x, weight, eps, self.tree_sum)

    def logits(self, hidden: Float32[Array, "T H"], table: Matrix) -> Float32[Array, "T vocab"]:
        return self.linear(hidden, table)

    def join(self, x: Float32[Array, "T H"]) -> Float32[Array, "T H"]:
        """The sum of what each device's share of a mixer or an MLP gave."""
        return x

    def add(self, layer: int, part: str, stream: Float32[Array, "T H"], x: Residual) -> Residual:
        """The residual stream with what a layer's `part`, its mixer or its MLP, gave."""
        return stream + self.join(materialize(x))

    def mixture(
        self,
        x: Float32[Array, "T H"],
        scores: Float32[Array, "T E"],
        gate_up: Matrix,
        down: Matrix,
        router: Router,
    ) -> Residual:
        best, chosen = self.route(scores, router.count)
        return self.experts(
            x, gate_up, down, chosen, router.routing_weights(best, scores, self.tree_sum)
        )

    def route(
        self, scores: Float32[Array, "T E"], count: int
    ) -> tuple[Float32[Array, "T R"], Int32[Array, "T R"]]:
        """The best `count` of a router's scores, best first, and whose they are."""
        best, chosen = lax.top_k(scores, count)
        return best, chosen

    def experts(
        self,
        x: Float32[Array, "T H"],
        gate_up: Matrix,
        down: Matrix,
        chosen: Int32[Array, "T R"],
        routing_weights: Float32[Array, "T R"],
    ) -> Float32[Array, "T H"]:
        """The sum of each token's chosen experts, weighted by their shares."""
        mix = (jax.nn.one_hot(chosen, down.shape[0]) * routing_weights[..., None]).sum(1)
        gate, up = jnp.split(self.einsum("th,eih->tei", x, dequantize(gate_up)), 2, axis=-1)
        return self.einsum("tei,ehi->th", jax.nn.silu(gate) * up * mix[..., None], dequantize(down))

    def attention(self, layer: int, gates: AttentionGates, x: Heads) -> Float32[Array, "T Hq D"]:
        """Gated attention, from its projections to what `o_proj` reads."""
        return gates.output(self.attend(layer, *gates.inputs(x, self.tree_sum)), x)

    def attend(
        self,
        layer: int,
        q: Float32[Array, "T Hq D"],
        k: Float32[Array, "T G D"],
        v: Float32[Array, "T G D"],
    ) -> Float32[Array, "T Hq D"]:
        """Causal softmax attention; `q` comes scaled."""
        k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        scores = jnp.where(jnp.tri(len(q), dtype=bool), self.einsum("thd,shd->hts", q, k), -jnp.inf)
        return self.einsum("hts,shd->thd", jax.nn.softmax(scores), v)

    def delta(self, layer: int, gates: DeltaGates, x: Projections) -> Float32[Array, "T Hv V"]:
        """A DeltaNet, from its projections to what `out_proj` reads."""
        inputs = gates.inputs(self.recent(layer, x.qkv, len(gates.taps)), x, self.tree_sum)
        return gates.output(self.recur(layer, inputs), x, self.tree_sum)

    def recent(
        self, layer: int, x: Float32[Array, "T C"], width: int
    ) -> list[Float32[Array, "T C"]]:
        """For each token the last `width` inputs of the convolution, oldest first."""
        padded = jnp.pad(x, ((width - 1, 0), (0, 0)))
        return [padded[tap : tap + len(x)] for tap in range(width)]

    def recur(self, layer: int, inputs: DeltaInputs) -> Float32[Array, "T Hv V"]:
        """The gated delta rule, from an empty memory."""
        length, heads, width = inputs.v.shape

        def in_blocks(x: Array) -> Array:
            padded = jnp.pad(x, [(0, -length % BLOCK)] + [(0, 0)] * (x.ndim - 1))
            return padded.reshape(-1, BLOCK, *x.shape[1:])

        empty = jnp.zeros((heads, width, inputs.k.shape[-1]), jnp.float32)
        _, out = lax.scan(delta_chunk, empty, jax.tree.map(in_blocks, inputs))
        return out.reshape(-1, heads, width)[:length]
