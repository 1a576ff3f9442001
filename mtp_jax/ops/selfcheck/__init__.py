"""Random test cases for each operation, and the check of a backend against the reference."""
