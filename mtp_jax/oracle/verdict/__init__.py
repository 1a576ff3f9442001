"""Tests the evidence, and decides. Start at `decide.py`."""
