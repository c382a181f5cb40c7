"""The C++ sources of the native ops, and their build. See docs/kernels.md."""
