"""What is fixed when a program is compiled."""

from dataclasses import dataclass

from jax.sharding import Mesh

from mtp_jax.config import ModelConfig
from mtp_jax.drafters.drafting import HEAD, Drafting
from mtp_jax.model.collectives import Collectives
from mtp_jax.ops import Numerics
from mtp_jax.ops.kernels import Kernels


@dataclass(frozen=True)
class Setup:
    """A program's static argument. With the shapes of the other arguments, it keys compilation."""

    config: ModelConfig  # Of one device's shard: it has only that device's heads.
    dtype: str
    kernels: Kernels
    mesh: Mesh | None = None
    drafting: Drafting = HEAD

    @property
    def collectives(self) -> Collectives:
        return Collectives(sharded=self.mesh is not None)

    @property
    def numerics(self) -> Numerics:
        return Numerics(exact=self.dtype == "float32")

    @property
    def unrolls_loops(self) -> bool:
        """A loop would run on the host, and so cut the step's one CUDA graph in pieces."""
        return self.kernels.gpu and bool(self.kernels.pallas)


def recurrent_layers(config: ModelConfig) -> list[int]:
    """The layers along the layer axis of the DeltaNets' state."""
    return [layer for layer, full in enumerate(config.full_attention) if not full]


def attention_layers(config: ModelConfig) -> list[int]:
    """The layers along the layer axis of the KV cache. The MTP head's is `config.num_layers`."""
    full_attention = [*config.full_attention, config.has_head]
    return [layer for layer, full in enumerate(full_attention) if full]
