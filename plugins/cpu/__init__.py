"""The CPU kernels, in C++. `_native` is built from this folder by the install."""
