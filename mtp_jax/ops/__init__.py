"""The model's costly operations. `kernels.Kernels` lists them and chooses their backends.

The operations are batch-invariant: the bits of a token's result do not depend on the other tokens
in the call, or on how many there are. Two helpers in `dense` do much of that. `tree_sum` fixes the
order of a sum, and `no_fma` keeps the compiler from fusing a multiplication into an addition.

A block is 64 consecutive tokens of a prompt, and a page holds the keys and values of as many. A
window is what one decode step runs for one sequence: its last token, and the drafts after it. A
slot is a sequence's row in the arrays of state. Rows that only pad a batch point at slot 0 and page
0, which are scratch, and whatever is not padding is called live. A backend is one implementation of
these operations.

One axis legend serves the whole package:

    T      tokens                            H      hidden size
    B      sequences in a decode step        W      tokens in a window
    N      blocks in a prefill               L      tokens in a block or a page
    S      slots                             P      pages in the pool
    M      pages in a sequence's page table  Q      queries in a row: L or W
    Hq     query heads                       G      KV heads
    D      width of an attention head        pairs  pairs of dimensions that RoPE rotates
    Hk     DeltaNet key heads                Hv     DeltaNet value heads
    K      width of a key head               V      width of a value head
    C      channels of the convolution       taps   width of the convolution
    E      experts                           R      experts that a token is routed to
    I      inner width of an MLP             vocab  vocabulary
    n      inputs of a matmul                m      outputs of a matmul
    splits partial sums, over K or over KV   terms  bfloat16 terms that add up to a float32
    tiles  tiles of one expert's tokens      height tokens in such a tile
    runs   runs of 128 logits                top    top log-probabilities that are reported
    Dq     a query and any gate: D or 2 D    down   rows of a weight's grid of scales
    across columns of that grid              entries  entries in a replay log
    layers layers of one kind, in a stack    read   layers whose output a drafter reads

Other lower-case names, such as `rows` and `padded`, are local to their signature. A name that
starts with `*` stands for any number of axes, and one that starts with `_` for an axis of any size.
"""

import os
from dataclasses import dataclass

import jax

SMS = 132
"""Streaming multiprocessors of an H100 or H200.

Kernels split their sums by this constant, so that results do not depend on the GPU at hand.
"""

COMPILER_OPTIONS = {
    # With excess precision XLA may skip a rounding to bfloat16 in one program and not in another.
    "xla_allow_excess_precision": False,
    # This pass counts a pool that is updated in place twice, and then wastes time making room.
    "xla_disable_hlo_passes": "rematerialization",
    # The autotuner would choose between two GPU code generators by timing, in each program anew.
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # These are what XLA captures in a CUDA graph by default, plus the collectives.
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUSTOM_CALL,CUBLAS,CUBLASLT,CUDNN,CONDITIONAL,DYNAMIC_SLICE_FUSION,COLLECTIVES"
    ),
    # A kernel that is fused with a slice of its operand is left out of the graph before CUDA 12.9.
    "xla_gpu_enable_dynamic_slice_fusion": False,
    # XLA compiles a CPU program in 32 parts by default, and parts beyond the cores only cost time.
    "xla_cpu_parallel_codegen_split_count": min(os.cpu_count() or 1, 32),
}
if jax.__version_info__ < (0, 11):  # Later versions have only the newer code generator.
    # For our many small operations, XLA's older CPU code generator compiles about 30% faster.
    COMPILER_OPTIONS["xla_cpu_use_fusion_emitters"] = False


@dataclass(frozen=True)
class Numerics:
    """Apart from the model's shapes, only this may affect how an operation rounds and sums.

    An operation is not told whether it is part of prefill or of decode, since both must agree.
    """

    exact: bool  # Matmuls keep float32's precision; otherwise their inputs are bfloat16.
