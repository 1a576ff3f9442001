"""Measuring a drafter: what is accepted, what that gains, and what other rules would accept."""
