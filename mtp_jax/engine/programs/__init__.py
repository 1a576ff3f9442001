"""The jitted programs, and the state that they keep on the device. Start at `decode.py`.

prefill, decode, draft, scoring   are the programs, which `jitted` compiles
setup, rows                       are their static and their varying inputs
state                             is what persists between steps
cache                             is the layers' part of that, and runs a forward pass over it
fused_ops, logits                 are the arithmetic that treats each token alone
block_drafter                     runs a block drafter, which has KV pages of its own
"""
