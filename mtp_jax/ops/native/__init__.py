"""A CPU's kernels, in C++, which are compiled on the machine at their first use."""
