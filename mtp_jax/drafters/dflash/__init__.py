"""DFlash and DFlash 2, the block drafters of Z Lab, in their published layout.

config.py    reads a drafter's `config.json`, and lists its tensors
drafter.py   the network, as a `BlockDrafter`
files.py     finds, loads and saves a drafter's folder
"""
