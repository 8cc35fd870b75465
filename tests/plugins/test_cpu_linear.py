"""The integer kernels at the ends of their ranges, where a sum could saturate."""

import numpy as np
import pytest

from graphs.backends.cpu_packing import pack
from graphs.quantize import dequantize, quantize
from graphs.weights import Weight
from plugins import records
from plugins.cpu import _native


def multiply(isa, format, matrix, x):
    stored = quantize(matrix, format)
    packed = pack(Weight(format, {"": matrix.shape}, matrix=True), stored)
    rows, out = np.zeros(len(x), records.ROW), np.zeros((len(x), len(matrix)), np.float32)
    fields = {
        name: _native.Tensor(array.ctypes.data, array.shape)
        for name, array in {"rows": rows, "x": x, "out": out}.items()
    }
    fields["weight"] = _native.Tensor(packed.ctypes.data, matrix.shape, format)
    tape = _native.Tape(isa, 1)
    tape.add(
        "linear",
        fields | {"count": len(x), "every": 1, "ending": 0, "eps": 0, "bias": None, "gain": None},
    )
    _native.Workers(1).replay(tape)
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
@pytest.mark.parametrize("format", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_input_spoils_its_own_row_and_no_other(isa, format, bad):
    x = np.ones((3, 64), np.float32)
    x[1, 5] = bad
    out, _ = multiply(isa, format, np.ones((4, 64), np.float32), x)
    assert np.isfinite(out).tolist() == [[True] * 4, [False] * 4, [True] * 4]


@pytest.mark.parametrize("streams", [1, 2, 4])
def test_the_bandwidth_probe_reads_every_byte(streams):
    words = np.random.default_rng(0).integers(2**32, size=3 << 18 | 16, dtype=np.uint32)
    assert _native.Workers(2).stream(words.view(np.uint8), streams) == np.bitwise_xor.reduce(words)
