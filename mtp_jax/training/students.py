"""What `mtp-jax train` can train: the MTP head, or a DFlash drafter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mtp_jax.checkpoint.contents import Contents
from mtp_jax.checkpoint.fingerprint import fingerprint
from mtp_jax.checkpoint.folder import read_json
from mtp_jax.checkpoint.head import export_head, read_head
from mtp_jax.config import Mixture, ModelConfig
from mtp_jax.drafters.block import BlockContext, BlockDrafter
from mtp_jax.drafters.dflash.config import (
    ARCHITECTURES,
    DFlashConfig,
    parse_dflash_config,
    usual_target_layer_ids,
)
from mtp_jax.drafters.dflash.files import DFlashSource, initial_params, save_dflash
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError
from mtp_jax.model.network import Weights, initial_head
from mtp_jax.training.block_loss import PREFIX, BlockLoss, Models
from mtp_jax.training.head_loss import HeadLoss
from mtp_jax.training.trainer import Stage

# Far from the target model, its hidden states teach much more than its distribution does.
_NEW_HEAD_REGRESSION = 2.0
_HEAD_DIM = 128
_QWEN_MASK_TOKEN = 248070
_QWEN_VOCAB_SIZE = 248320


@dataclass(frozen=True)
class HeadStudent:
    contents: Contents
    depths: int
    loss_vocab_size: int | None = None

    @property
    def is_new(self) -> bool:
        return not any(name.startswith("mtp.") for name in self.contents.tensors)

    @property
    def identity(self) -> dict[str, Any]:
        """What decides the trained weights, besides the data, the model and the recipe."""
        return {"drafter": None}

    def teacher_options(self, options: Options) -> Options:
        return options

    def model_config(self, loaded: ModelConfig) -> ModelConfig:
        return replace(loaded, has_head=True)

    def stage(self, temperature: float, exact: bool, **schedule: Any) -> Stage:
        regression = _NEW_HEAD_REGRESSION if self.is_new else 0
        whole = HeadLoss(self.depths, temperature, exact=exact, regression=regression)
        loss = replace(whole, vocab_size=self.loss_vocab_size)
        return Stage(loss, lambda path: path.startswith("mtp."), held_out_loss=whole, **schedule)

    def weights(self, config: ModelConfig, seed: int) -> Weights:
        return initial_head(config, seed) if self.is_new else read_head(self.contents, config)

    def export(self, config: ModelConfig, weights: Weights, target: Path) -> None:
        export_head(self.contents, config, weights, target)


class _LayerReader(BlockDrafter):
    """Makes the teacher's prefill return some layers. It is never asked for drafts."""

    def __init__(self, target_layer_ids: Sequence[int]) -> None:
        self.target_layer_ids = target_layer_ids

    def draft_block(self, params: Any, state: Any, context: BlockContext) -> Any:
        return np.zeros((len(context.token), context.k), np.int32)


@dataclass(frozen=True)
class DFlashStudent:
    """Has the methods of `HeadStudent`. With a `source`, it fine-tunes that drafter."""

    published: dict[str, Any]
    source: DFlashSource | None = None

    @staticmethod
    def existing(source: DFlashSource, target: ModelConfig) -> "DFlashStudent":
        config = source.config(target)
        source.tensors(config)
        if config.has_own_vocabulary:
            raise InputError("a drafter with a vocabulary of its own cannot be fine-tuned")
        return DFlashStudent(read_json(source.folder(weights=True) / "config.json"), source)

    @staticmethod
    def new(
        method: str,
        target: ModelConfig,
        layers: int,
        block_size: int,
        target_layer_ids: Sequence[int] | None,
    ) -> "DFlashStudent":
        """Its shapes follow those of the published drafters, in proportion to the target's."""
        hidden = target.hidden_size
        heads = max(min(hidden // _HEAD_DIM, 32), 1)
        mlp = target.mlps[-1]
        usual_ids = usual_target_layer_ids(target.num_layers, max(layers, 2))
        # Any id will do, since the masks follow the anchor. Qwen3.5's drafters all use one.
        is_qwen = target.vocab_size == _QWEN_VOCAB_SIZE
        own: dict[str, Any] = {
            "block_size": block_size,
            "mask_token_id": _QWEN_MASK_TOKEN if is_qwen else 0,
            "target_layer_ids": list(
                target_layer_ids
                or (usual_ids if target.num_layers > 4 else range(target.num_layers))
            ),
        }
        if method == "dflash2":
            own |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_top_k": 16}
            own["selector_rank"] = 64 if hidden < 1024 else 256
        published = {
            "architectures": [ARCHITECTURES[method]],
            "model_type": "qwen3",
            "vocab_size": target.vocab_size,
            "hidden_size": hidden,
            "intermediate_size": 2 * hidden if isinstance(mlp, Mixture) else mlp,
            "num_hidden_layers": layers,
            "layer_types": ["full_attention"] * layers,
            "num_attention_heads": heads,
            "num_key_value_heads": heads // 4 if heads % 4 == 0 else 1,
            "head_dim": _HEAD_DIM,
            "max_position_embeddings": target.context_length,
            "rope_theta": target.rope_theta,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": False,
            "num_target_layers": target.num_layers,
            "block_size": block_size,
            "dflash_config": own,
        }
        parse_dflash_config(published)
        return DFlashStudent(published)

    @property
    def config(self) -> DFlashConfig:
        return parse_dflash_config(self.published)

    @property
    def is_new(self) -> bool:
        return self.source is None

    @property
    def identity(self) -> dict[str, Any]:
        start = self.source and fingerprint(self.source.folder(weights=True))
        return {"drafter": self.published, "first_drafter": start}

    def teacher_options(self, options: Options) -> Options:
        reader = _LayerReader(self.config.target_layer_ids)
        return replace(options, drafter=reader, speculative_config=None, num_speculative_tokens=0)

    def model_config(self, loaded: ModelConfig) -> ModelConfig:
        return loaded

    def stage(self, temperature: float, exact: bool, **schedule: Any) -> Stage:
        loss = BlockLoss(self.config, temperature, exact)
        return Stage(loss, trains=lambda path: path.startswith(PREFIX), build=Models.of, **schedule)

    def weights(self, config: ModelConfig, seed: int) -> Weights:
        if self.source is None:
            return {PREFIX + name: x for name, x in initial_params(self.config, seed)}
        tensors = self.source.tensors(self.config)
        return {PREFIX + name: x.whole().astype(np.float32) for name, x in tensors.items()}

    def export(self, config: ModelConfig, weights: Weights, target: Path) -> None:
        params = {path.removeprefix(PREFIX): x for path, x in weights.items()}
        save_dflash(target, self.published, params)


Student = HeadStudent | DFlashStudent
