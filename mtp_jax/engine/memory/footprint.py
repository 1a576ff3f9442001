"""The bytes that one device holds, and moves in a step. They are computed from shapes alone."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax

from mtp_jax.checkpoint.formats import Formats, shard_shapes
from mtp_jax.config import ModelConfig
from mtp_jax.drafters.auto import Drafts
from mtp_jax.drafters.block import BlockDrafter
from mtp_jax.drafters.dflash.drafter import DFlashDrafter
from mtp_jax.drafters.drafting import HEAD, ROUGH_OUTPUT, Drafting
from mtp_jax.drafters.shortlist import REMEMBERED, ShortlistDrafter
from mtp_jax.engine.programs.state import State, empty_state
from mtp_jax.limits import BLOCK
from mtp_jax.model.sharding import shard_config
from mtp_jax.ops import SMS
from mtp_jax.ops.native.rough_logits import has_rough_copy, rough_shapes
from mtp_jax.quant.storage import size_in_bytes


@dataclass(frozen=True)
class Footprint:
    """A model in its weight formats, divided among `devices`. No array is allocated."""

    config: ModelConfig
    formats: Formats
    dtype: str
    devices: int
    drafting: Drafting = HEAD
    native: bool = False  # Whether it runs on the C++ kernels.

    @cached_property
    def shard(self) -> ModelConfig:
        """The config with one device's numbers of heads."""
        return shard_config(self.config, self.devices)

    @cached_property
    def weights(self) -> dict[str, Any]:
        """One device's weights, with shapes and dtypes in place of arrays."""
        shard_config(self.config, self.devices)  # Refuses a mesh that does not divide the model.
        return shard_shapes(self.config, self.formats, self.devices, self.native)

    @cached_property
    def unit_state(self) -> State:
        """The shapes of a state with one slot and one page."""
        return self.state(1, 1, 0)

    def state(self, slots: int, pages: int, snapshots: int) -> State:
        return jax.eval_shape(
            lambda: empty_state(self.shard, self.dtype, slots, pages, snapshots, self.drafting)
        )

    @cached_property
    def output_path(self) -> str:
        return "embed_tokens.weight" if self.config.tied_embeddings else "lm_head.weight"

    @cached_property
    def drafter_params(self) -> dict[str, Any]:
        """The weights that only drafting reads, apart from the head's."""
        output = self.weights[self.output_path]
        has_shortlist = isinstance(self.drafting.drafter, ShortlistDrafter)
        if self.native and has_shortlist and self.devices == 1 and has_rough_copy(output):
            return {ROUGH_OUTPUT: rough_shapes(output)}
        return jax.eval_shape(lambda x: x, self.drafting.params)

    @property
    def rough_path(self) -> str | None:
        """The weight of which drafting has a rough copy, if there is one."""
        return self.output_path if ROUGH_OUTPUT in self.drafter_params else None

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
        return max(size_in_bytes(self.unit_state.pools), 1)

    @cached_property
    def token_width(self) -> int:
        """The most values that a token has in any one array of a prefill."""
        config = self.config
        routed = self.config.mixture.experts_per_token if self.config.mixture else 1
        widest = max(max(x.shape) for path, x in self.weights.items() if "layers." in path)
        return max(widest, config.hidden_size * max(routed, self.devices))

    @property
    def can_draft(self) -> bool:
        return self.config.has_head or not self.drafting.is_head

    def choices(self, drafts: Drafts) -> tuple[int, ...]:
        """Every k that this model may run with this setting."""
        return self.drafting.choices(drafts if self.can_draft else 0)

    def most_drafts(self, drafts: Drafts) -> int:
        return max(self.choices(drafts))

    def request_width(self, k: int) -> int:
        """The most values that a sequence has in any one array of a decode with `k` drafts."""
        return max((k + 1) * self.shard.vocab_size, self._attention_width(k))

    def _attention_width(self, k: int) -> int:
        """A bound on the values in a sequence's split-KV partial results."""
        shard = self.shard
        queries = (k + 1) * shard.query_heads // shard.kv_heads
        query_rows = math.ceil(queries / 64) * 64  # The kernel pads them to whole tiles.
        return (SMS + shard.kv_heads) * query_rows * shard.head_dim

    def workspace_bytes(self, tokens: int, slots: int, k: int) -> int:
        """Room for the temporaries of a GPU's step: a prefill of `tokens`, or a full decode.

        The factors are generous counts of the arrays alive at once. `plan --compile` gives the
        compiler's own figure, and the tests hold it below this one.
        """
        config = self.config
        experts = self.config.mixture.experts // self.devices if self.config.mixture else 0
        dense_width = max((mlp for mlp in config.mlps if isinstance(mlp, int)), default=0)
        per_token = max(self.token_width, 2 * dense_width // self.devices)  # A gate and its input.
        per_token *= 32 if self.dtype == "float32" else 12
        per_token += 12 * len(self.drafting.target_layers) * config.hidden_size
        prefill = tokens * per_token + 16 * experts * BLOCK * config.hidden_size
        # Eight float32 arrays of logits are alive at once, or two of attention's partial sums.
        decode = 4 * slots * max(8 * (k + 1) * config.vocab_size, 2 * self._attention_width(k))
        # The XLA backend converts a matrix before it multiplies by it, and the output's is largest.
        converted = 4 * config.vocab_size // self.devices * config.hidden_size
        return max(prefill, decode) + converted // (1 if self.dtype == "float32" else 4)

    def step_bytes(self, batch: int, k: int, context: float) -> float:
        """The least memory traffic of a decode step with `k` drafts, at `context` tokens.

        Each forward pass reads its weights and the live keys and values once, and the recurrent
        state is read and written. An expert counts by the chance that some token chooses it, if
        all experts are equally likely.
        """
        weights = self.weights
        mixture = self.config.mixture
        state = self.unit_state
        output = size_in_bytes(weights[self.output_path])
        cache = size_in_bytes(state.pages) / max(state.pages.keys.shape[1], 1) * context / BLOCK

        def one_pass(prefix: str, tokens: int, attention_layers: int) -> float:
            expert_fraction = mixture.share_chosen(tokens) if mixture else 1
            layers = sum(
                size_in_bytes(weight) * (expert_fraction if ".experts." in path else 1)
                for path, weight in weights.items()
                if path.startswith(prefix)
            )
            return layers + batch * attention_layers * cache

        verify = one_pass("layers.", batch * (k + 1), sum(self.config.full_attention)) + output
        drafter = self.drafting.drafter
        if isinstance(drafter, ShortlistDrafter):
            rows = self.config.vocab_size // self.devices
            listed = size_in_bytes(self.drafter_params) or output
            output = min(listed * drafter.size + output * batch * REMEMBERED, listed * rows) // rows
        if self.drafting.is_head:
            draft = one_pass("mtp.", batch, 1) + output
        else:
            draft = size_in_bytes(self.drafter_params)
        if block_drafter := self.drafting.block_drafter:  # One pass makes all the drafts.
            draft = (self._drafter_bytes(block_drafter, batch, context) + output) / max(k, 1)
        return verify + k * draft + 2 * batch * size_in_bytes(state.slots.deltanet.recurrent_state)

    def _drafter_bytes(self, drafter: BlockDrafter, batch: int, context: float) -> float:
        """What a block drafter's pass reads of its own. DFlash only looks up in its codebooks."""
        cache = size_in_bytes(self.unit_state.draft_pages) / BLOCK * batch
        if not isinstance(drafter, DFlashDrafter):
            return size_in_bytes(self.drafter_params) + cache * context
        seen = [min(context, window or context) for window in drafter.config.windows]
        matrices = [x for name, x in drafter.params.items() if "codebook" not in name]
        return size_in_bytes(matrices) + cache * sum(seen) / len(seen)
