"""The GPU kernels, in Triton. They are compiled to cubins at build; serving never imports them.

Pointers come first, then the integers that differ between launches, then constants in capitals.
Batch, K and layer are never constants, so that one cubin serves every bucket.
"""
