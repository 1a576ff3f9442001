"""What prefill and decode share: the model run on rows of consecutive tokens, over the state."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Float32, Int32, Shaped

from mtp_jax.engine.programs.state import Setup, State
from mtp_jax.model.context import Pass
from mtp_jax.model.network import Model
from mtp_jax.model.sharding import AXIS
from mtp_jax.ops import Numerics, dense
from mtp_jax.ops.storage import Matrix


class InvariantPass(Pass):
    """Replaces each sum by one whose order does not depend on the number of tokens.

    On a mesh it runs on every device, with that device's share of the weights.
    """

    prefill = True

    def __init__(self, setup: Setup, positions: Int32[Array, " T"]) -> None:
        super().__init__(positions)
        self.setup = setup
        self.numerics = Numerics(setup.dtype == "float32", self.prefill)

    def tree_sum(self, x: Float32[Array, "*rows n"]) -> Float32[Array, "*rows 1"]:
        return dense.tree_sum(x)

    def embed(
        self, table: Float[Array, "vocab H"], tokens: Int32[Array, " T"]
    ) -> Float32[Array, "T H"]:
        rows, ours = self.own(tokens, len(table))
        return self.join(jnp.where(ours[:, None], dense.look_up(table, rows), 0))

    def linear(self, x: Float32[Array, "T n"], weight: Matrix) -> Float32[Array, "T m"]:
        return self.setup.kernels.linear(x, weight, self.numerics)

    def logits(self, hidden: Float32[Array, "T H"], table: Matrix) -> Float32[Array, "T vocab"]:
        return self._side_by_side(self.linear(hidden, table))

    @jax.named_scope("logits")
    def first_logits(
        self,
        hidden: Float32[Array, "T H"],
        table: Matrix,
        count: int,
        whole: Bool[Array, " T"] | None,
    ) -> Float32[Array, "T vocab"]:
        """Those of the first `count` ids and -inf for the rest, but all for the `whole` rows."""
        whole = jnp.zeros(len(hidden), bool) if whole is None else whole
        outputs = min(count, table.shape[0])
        ours = self.setup.kernels.shortlist_linear(
            hidden, table, whole.any(), self.numerics, outputs
        )
        logits = self._side_by_side(ours)
        return jnp.where(whole[:, None] | (jnp.arange(logits.shape[1]) < count), logits, -jnp.inf)

    @jax.named_scope("logits")
    def logits_of(
        self, hidden: Float32[Array, "T H"], table: Matrix, tokens: Int32[Array, "T n"]
    ) -> Float32[Array, "T n"]:
        rows, ours = self.own(tokens, table.shape[0])
        logits = dense.tree_sum(dense.look_up(table, rows) * hidden[:, None])[..., 0]
        return self.join(jnp.where(ours, logits, 0))

    def _side_by_side(self, ours: Float32[Array, "T share"]) -> Float32[Array, "T vocab"]:
        return lax.all_gather(ours, AXIS, axis=1, tiled=True) if self.setup.mesh else ours

    def join(self, x: Float32[Array, "T H"]) -> Float32[Array, "T H"]:
        """In the order of the devices. An all-reduce chooses its order by the array's size."""
        return reduce(jnp.add, lax.all_gather(x, AXIS)) if self.setup.mesh else x

    def own(
        self, indices: Int32[Array, "*shape"], count: int
    ) -> tuple[Int32[Array, "*shape"], Bool[Array, "*shape"]]:
        """Indices into this device's `count` rows of a divided array, and which are really here."""
        if self.setup.mesh is None:
            return indices, jnp.ones(indices.shape, bool)
        return indices % count, indices // count == lax.axis_index(AXIS)


class CachedPass(InvariantPass):
    """Row i holds `lengths[i]` tokens from position `starts[i]`, padded to `width`.

    Rows of length 0 come last and point at the scratch slot and page. The pass holds the arrays
    that layers replace as they run; `state` gathers them again.
    """

    def __init__(
        self,
        setup: Setup,
        state: State,
        slots: Int32[Array, " rows"],
        tables: Int32[Array, "rows M"],
        starts: Int32[Array, " rows"],
        lengths: Int32[Array, " rows"],
        width: int,
    ) -> None:
        self.grid = starts[:, None] + jnp.arange(width)
        super().__init__(setup, self.grid.ravel())
        self.slots = slots
        self.tables = tables
        self.starts = starts
        self.lengths = lengths
        self.live = jnp.arange(width) < lengths[:, None]
        self.held = state.slots
        self.pages = dict(state.pages)
        self.recurrent_state = dict(state.slots.recurrent_state)
        self.log = dict(state.slots.log)
        self.conv = dict(state.slots.conv)

    def state(self, **changes: object) -> State:
        """The state as the layers have left it, with `changes` to the rest of the slots."""
        held = self.held.replace(
            recurrent_state=self.recurrent_state, log=self.log, conv=self.conv, **changes
        )
        return State(held, self.pages)

    def by_row(self, x: Shaped[Array, "T *rest"]) -> Shaped[Array, "rows width *rest"]:
        return x.reshape(*self.grid.shape, *x.shape[1:])

    def lagged(
        self, history: Float32[Array, "rows n C"], x: Float32[Array, "T C"]
    ) -> list[Float32[Array, "T C"]]:
        """`x` delayed by n tokens, by n - 1, and so on to `x` itself; `history` comes before it."""
        joined = jnp.concatenate([history, self.by_row(x)], axis=1)
        width = self.grid.shape[1]
        return [joined[:, at : at + width].reshape(x.shape) for at in range(history.shape[1] + 1)]

    def experts(
        self,
        x: Float32[Array, "T H"],
        gate_up: Matrix,
        down: Matrix,
        chosen: Int32[Array, "T R"],
        routing_weights: Float32[Array, "T R"],
    ) -> Float32[Array, "T H"]:
        chosen, ours = self.own(chosen, down.shape[0])
        live = ours & self.live.reshape(-1, 1)
        return self.setup.kernels.routed_experts(
            x, gate_up, down, chosen, routing_weights, live, self.numerics
        )

    def attend(
        self,
        layer: int,
        q: Float32[Array, "T Hq D"],
        k: Float32[Array, "T G D"],
        v: Float32[Array, "T G D"],
    ) -> Float32[Array, "T Hq D"]:
        self._write(layer, k, v)
        return self.setup.kernels.paged_attention(
            self.by_row(q), self.pages[layer], *self.reach(layer), self.numerics
        ).reshape(q.shape)

    def reach(self, layer: int) -> tuple[Array, Array, Array, int]:
        """The tables, starts and lengths, and the first key to read: the head has no entry 0."""
        return self.tables, self.starts, self.lengths, int(layer == self.setup.config.num_layers)

    def write_mtp_kv(
        self,
        model: Model,
        tokens: Int32[Array, " T"],
        before: Float32[Array, "rows 1 H"],
        hidden: Float32[Array, "T H"],
    ) -> None:
        """Write the head's entry i from token i and the backbone's own hidden state at i - 1."""
        if self.setup.config.has_head:
            previous, _ = self.lagged(before, hidden)
            entries = model.mtp.keys_values(model.embed(tokens, self), previous, self)
            self._write(self.setup.config.num_layers, *entries)

    def _write(self, layer: int, k: Float32[Array, "T G D"], v: Float32[Array, "T G D"]) -> None:
        self.pages[layer] = self.pages[layer].write(
            self.tables, self.grid, self.by_row(k), self.by_row(v)
        )
