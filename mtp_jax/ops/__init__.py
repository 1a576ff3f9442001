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

BLOCK = 64
"""Tokens in a prefill block, a KV page and a delta-rule chunk, which are one and the same."""
