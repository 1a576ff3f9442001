"""Which sequences run in each step, and which pages they hold. All of it is plain Python."""
