"""Timing the engine beside the memory-bandwidth floor and beside transformers."""
