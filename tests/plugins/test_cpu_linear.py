"""The matrix kernels alone: at the ends of their ranges, and on matrices of many tasks."""

import numpy as np
import pytest

from graphs.backends.cpu_packing import pack_all
from graphs.backends.host_memory import allocate
from graphs.models.quantize import dequantize, quantize
from graphs.models.weights import Weight
from plugins import records
from plugins.cpu import _native


def placed(array):
    """A copy in the back end's own memory, which an emulated native module can see too."""
    copy = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def multiply(isa, format, matrix, x, threads=1, slots=0):
    format, bits = ("int8", 8) if format == "w8a8" else (format, 16)
    stored, weight = quantize(matrix, format), Weight(format, {"": matrix.shape}, matrix=True)
    packed = pack_all({"weight": weight}, lambda _: stored, bits, threads)
    rows = placed(np.zeros(len(x), records.ROW))
    rows["slot"] = slots
    x, out = placed(x), placed(np.zeros((len(x), len(matrix)), np.float32))
    fields = packed.tensors | {
        name: _native.Tensor(array.ctypes.data, array.shape)
        for name, array in {"rows": rows, "x": x, "out": out}.items()
    }
    tape = _native.Tape(isa, threads)
    tape.add(
        "linear",
        fields
        | {"count": len(x), "epilogue": 0, "eps": 0, "bias": None, "norm": None}
        | {"limit": 0, "scale": 1},
    )
    _native.Workers(threads).replay(tape)
    return out, dequantize(stored, format, matrix.shape[1])


@pytest.mark.parametrize("isa", _native.isas())
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_extreme_values_do_not_saturate(isa, format):
    signs = np.array([np.ones(256), -np.ones(256), np.resize([1, -1], 256)], np.float32)
    matrix = np.concatenate([signs, signs * 0.875])
    matrix[3:, ::32] = -signs[:, ::32]  # which puts the rest at int4's highest level
    x = np.concatenate([signs * 3e4, signs * 1e-20, signs * 0])
    out, weights = multiply(isa, format, matrix, x)
    np.testing.assert_allclose(out, x.astype(np.float64) @ weights.T, rtol=1e-5, atol=1e-24)


@pytest.mark.parametrize("isa", _native.isas())
def test_the_greatest_weights_times_8_bit_activations_do_not_overflow(isa):
    """The weights are biased, so a sum that overflowed for +127 would not for -127."""
    random = np.random.default_rng(0)
    sizes = random.random((60, 256), np.float32) ** np.repeat([0, 1, 8], 20)[:, None]
    signs = np.where(random.random((60, 256)) < np.resize([0, 0.1, 0.5, 1], (60, 1)), -1, 1)
    x, ones = np.float32(sizes * signs), np.ones(256, np.float32)
    out, weights = multiply(isa, "w8a8", np.stack([ones, -ones]), x)
    assert np.array_equal(out[:, 0], -out[:, 1])
    assert (np.abs(out - x @ weights.T).max(axis=1) < np.abs(x).sum(axis=1) / 60).all()


@pytest.mark.parametrize("isa", _native.isas())
@pytest.mark.parametrize("size", [1e-20, 1, 3e4])
def test_an_8_bit_activation_is_as_close_as_its_own_neighbours_allow(isa, size):
    x = size * np.random.default_rng(0).standard_normal((9, 192), np.float32)
    x[:, 70] *= 100
    x[8] = 0
    out, weights = multiply(isa, "w8a8", np.eye(192, dtype=np.float32), x)
    error, largest = (np.abs(one).reshape(9, -1, 32).max(axis=2) for one in (out - x @ weights, x))
    assert (error <= largest / 60).all() and error.sum() < largest.sum() / 200


@pytest.mark.parametrize("isa", _native.isas())
@pytest.mark.parametrize("format", ["bf16", "int8", "w8a8", "int4"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_input_spoils_its_own_row_and_no_other(isa, format, bad):
    x = np.ones((3, 64), np.float32)
    x[1, 5] = bad
    out, _ = multiply(isa, format, np.ones((4, 64), np.float32), x)
    assert np.isfinite(out).tolist() == [[True] * 4, [False] * 4, [True] * 4]


@pytest.mark.parametrize("isa", _native.isas())
@pytest.mark.parametrize("format", ["bf16", "int8", "w8a8", "int4"])
def test_a_large_matrix_gives_a_row_the_same_bits_however_it_is_shared_out(isa, format):
    random = np.random.default_rng(0)
    matrix, x = (random.standard_normal((rows, 1100), np.float32) for rows in (1555, 61))
    whole, weights = multiply(isa, format, matrix, x)
    assert np.abs(whole - x @ weights.T).max() < {"int4": 1.5, "w8a8": 1}.get(format, 0.01)
    for threads, rows in ((2, 1), (3, 2), (2, 7), (3, 19), (2, 61)):
        live = np.arange(rows) % 4 != 2
        out, _ = multiply(isa, format, matrix, x[:rows], threads, slots=live - 1)
        assert out[live].tobytes() == whole[:rows][live].tobytes() and not out[~live].any()


@pytest.mark.parametrize(("streams", "ahead"), [(1, 8192), (2, 0), (4, 0)])
def test_the_bandwidth_probe_reads_every_byte(streams, ahead):
    words = np.random.default_rng(0).integers(2**32, size=5 << 19 | 19, dtype=np.uint32)
    found = _native.Workers(2).stream(words.view(np.uint8), streams, ahead)
    assert found == np.bitwise_xor.reduce(words)
