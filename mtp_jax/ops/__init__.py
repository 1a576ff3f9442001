"""The hot operations, written so that a row's bits never depend on the rows beside it.

One axis legend serves the whole package:

    T  tokens               H  hidden size           vocab  vocabulary
    B  rows of a decode     W  tokens in its window  N      blocks of a prefill
    L  tokens in a block    S  slots                 P      pages in the pool
    Hq query heads          G  KV heads              D      their width
    Hk DeltaNet key heads   Hv its value heads       K, V   their widths
    C  conv channels        E  experts               I      an MLP's width
    R  experts per token    M  pages in a request's table
"""

from dataclasses import dataclass

SMS = 132
"""Multiprocessors of an H100 or an H200. Kernels split sums by this, never by the card at hand."""

COMPILER_OPTIONS = {
    # With excess precision XLA may skip a rounding to bfloat16 in one program and not in another.
    "xla_allow_excess_precision": False,
    # This pass counts a pool that is updated in place twice, and then labours to make room.
    "xla_disable_hlo_passes": "rematerialization",
    # By timing, XLA would choose between two GPU code generators anew for each program.
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # What XLA captures in a CUDA graph by default, and the collectives as well.
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUSTOM_CALL,CUBLAS,CUBLASLT,CUDNN,CONDITIONAL,DYNAMIC_SLICE_FUSION,COLLECTIVES"
    ),
    # A kernel that is fused with a slice of its operand is left out of the graph before CUDA 12.9.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}


@dataclass(frozen=True)
class Numerics:
    """All that an operation may choose its order of sums by, apart from the model's shapes."""

    exact: bool  # Matmuls keep float32's precision; otherwise their inputs are bfloat16.
    prefill: bool
