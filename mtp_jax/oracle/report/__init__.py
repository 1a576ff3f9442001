"""Writes a judgement as plain data, as sentences and as a page."""
