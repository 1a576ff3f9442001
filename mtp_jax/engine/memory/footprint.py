"""The bytes that one device holds and moves. They follow from shapes alone."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax

from mtp_jax.checkpoint.formats import Formats, shard_shapes
from mtp_jax.config import Mixture, ModelConfig
from mtp_jax.drafters.drafting import HEAD, Drafting
from mtp_jax.drafters.shortlist import REMEMBERED, ShortlistDrafter
from mtp_jax.engine.programs.state import State, empty_state
from mtp_jax.limits import BLOCK
from mtp_jax.model.sharding import shard_config
from mtp_jax.ops import SMS
from mtp_jax.ops.storage import size_in_bytes


@dataclass(frozen=True)
class Footprint:
    config: ModelConfig
    formats: Formats
    dtype: str
    devices: int
    drafting: Drafting = HEAD

    @cached_property
    def shard(self) -> ModelConfig:
        return shard_config(self.config, self.devices)

    @cached_property
    def weights(self) -> dict[str, Any]:
        shard_config(self.config, self.devices)  # Refuses a size that does not divide.
        return shard_shapes(self.config, self.formats, self.devices)

    @cached_property
    def unit_state(self) -> State:
        """Of one slot and one page."""
        return self.state(1, 1, 0)

    def state(self, slots: int, pages: int, snapshots: int) -> State:
        rows = slots, pages, snapshots
        return jax.eval_shape(partial(empty_state, self.shard, self.dtype, *rows, self.drafting))

    @cached_property
    def drafter_params(self) -> dict[str, Any]:
        return jax.eval_shape(lambda x: x, self.drafting.params)

    @cached_property
    def weight_bytes(self) -> int:
        return size_in_bytes([self.weights, self.drafter_params])

    @property
    def slot_bytes(self) -> int:
        return size_in_bytes(self.unit_state.slots)

    @property
    def snapshot_bytes(self) -> int:
        return size_in_bytes(self.unit_state.slots.recurrence)

    @property
    def page_bytes(self) -> int:
        return max(size_in_bytes(self.unit_state.pages), 1)

    @cached_property
    def mixture(self) -> Mixture | None:
        return next((mlp for mlp in self.config.mlps if isinstance(mlp, Mixture)), None)

    @cached_property
    def token_width(self) -> int:
        """The most values that a token has in any one array of a prefill."""
        config = self.config
        routed = self.mixture.experts_per_token if self.mixture else 1
        layers = (x.shape for path, x in self.weights.items() if "layers." in path)
        return max(max(map(max, layers)), config.hidden_size * max(routed, self.devices))

    def request_width(self, k: int) -> int:
        """The most values that a request has in one array of a decode: logits, or attention's."""
        return max((k + 1) * self.shard.vocab_size, self._attention_width(k))

    def _attention_width(self, k: int) -> int:
        shard = self.shard
        query_rows = -(-(k + 1) * shard.query_heads // shard.kv_heads // 64) * 64
        return (SMS + shard.kv_heads) * query_rows * shard.head_dim

    def workspace_bytes(self, tokens: int, slots: int, k: int) -> int:
        """Room for the temporaries of a GPU's step: a prefill of `tokens`, or a full decode.

        The factors are generous counts of the arrays alive at once. `plan --compile` gives the
        compiler's own figure, and the tests hold it below this one.
        """
        config = self.config
        experts = self.mixture.experts // self.devices if self.mixture else 0
        prefill = 48 * tokens * self.token_width + 16 * experts * BLOCK * config.hidden_size
        # Eight float32 arrays of logits are alive at once, or two of attention's partial sums.
        decode = 4 * slots * max(8 * (k + 1) * config.vocab_size, 2 * self._attention_width(k))
        # XLA's forms widen a matrix, the output's being the largest, before they multiply by it.
        widened = 4 * config.vocab_size // self.devices * config.hidden_size
        return max(prefill, decode) + widened // (1 if self.dtype == "float32" else 4)

    def step_bytes(self, batch: int, k: int, context: float) -> float:
        """Weights read once a pass, recurrent memory read and written, and live keys and values.

        Experts count as often as they would be read if tokens chose them evenly.
        """
        weights = self.weights
        mixture = self.mixture
        state = self.unit_state
        passed_over = 1 - mixture.experts_per_token / mixture.experts if mixture else 0
        output = size_in_bytes(weights.get("lm_head.weight", weights["embed_tokens.weight"]))
        cache = size_in_bytes(next(iter(state.pages.values()), ())) * context / BLOCK

        def one_pass(prefix: str, tokens: int, attending: int) -> float:
            layers = sum(
                size_in_bytes(array) * (1 - passed_over**tokens if ".experts." in path else 1)
                for path, array in weights.items()
                if path.startswith(prefix)
            )
            return layers + batch * attending * cache

        verify = one_pass("layers.", batch * (k + 1), sum(self.config.full_attention)) + output
        if isinstance(drafter := self.drafting.drafter, ShortlistDrafter):
            rows = self.config.vocab_size // self.devices
            output = output * min(drafter.size + batch * REMEMBERED, rows) // rows
        own = size_in_bytes(self.drafter_params)
        draft = one_pass("mtp.", batch, 1) + output if self.drafting.is_head else own
        return verify + k * draft + 2 * batch * size_in_bytes(state.slots.recurrent_state)
