"""The C++ kernels for x86 processors. They are compiled on the user's machine at first use."""
