"""The oracle: each op in plain torch, row by row, written to be read.

Tensors arrive as torch tensors and records as NumPy structured arrays, under the op's field names.
"""
