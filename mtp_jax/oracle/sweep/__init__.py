"""Driving a server through varied traffic, to find what makes it fail."""
