"""Reads files into outputs, each with what is known of its request. It needs no weights."""
