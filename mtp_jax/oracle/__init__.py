"""The oracle: it judges whether another engine's outputs are corrupted.

docs/detection.md explains the method. `verify.py` takes a row through these stages:

    inputs      reads it, and works out what the engine did with its request
    scoring     runs it through our prefill, exactly and with simulated rounding
    verdict     tests the evidence, and decides
    report      writes the verdicts down

After a misfit, `diagnosis` looks for its cause before anything is decided. `sweep` collects outputs
from a live server, and `dumps` compares two implementations layer by layer.
"""
