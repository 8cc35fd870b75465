import numpy as np
import pytest

from graphs.models.quantize import GROUPS, dequantize, quantize, stored_bytes


@pytest.mark.parametrize(("format", "levels"), [("int8", 2 * 127), ("int4", 8)])
def test_a_weight_comes_back_within_a_step_of_its_group(format, levels):
    matrix = np.random.default_rng(0).standard_normal((5, 150), np.float32)
    matrix[1] *= 100
    matrix[2] = 0
    stored = quantize(matrix, format)
    error = np.abs(dequantize(stored, format, 150) - matrix)
    for start in range(0, 150, GROUPS[format]):
        group = np.s_[:, start : start + GROUPS[format]]
        assert (error[group].max(1) <= 1.01 * np.abs(matrix[group]).max(1) / levels).all()
    assert stored.values.nbytes + stored.scales.nbytes == stored_bytes(matrix.shape, format)


@pytest.mark.parametrize("size", [1, 1e-3, 2e-5, 1e-8])
def test_int8_is_the_nearest_level_even_where_a_scale_has_few_bits(size):
    matrix = size * np.random.default_rng(0).standard_normal((4100, 64), np.float32)
    before, stored = matrix.copy(), quantize(matrix, "int8")
    scales = (np.abs(before).max(axis=1, keepdims=True) / 127).astype(np.float16)
    levels = np.clip(np.rint(before / np.where(scales, scales, 1)), -127, 127)
    assert (stored.scales == scales).all() and (stored.values == levels).all()
    assert (matrix == before).all()


def test_int4_is_stored_as_the_format_says():
    stored = quantize(np.array([[-8, 7, 0, 1] + [0] * 28], np.float32), "int4")
    assert (stored.values[0, :3].tolist(), stored.scales.tolist()) == ([0xF0, 0x98, 0x88], [[1.0]])


@pytest.mark.parametrize("size", [1, 1e-3])
def test_fp8_keeps_each_weight_within_a_sixteenth_of_itself(size):
    matrix = size * np.random.default_rng(0).standard_normal((5, 150), np.float32)
    stored = quantize(matrix, "fp8")
    assert stored.values.nbytes + stored.scales.nbytes == stored_bytes(matrix.shape, "fp8")
    np.testing.assert_allclose(dequantize(stored, "fp8", 150), matrix, 1 / 16, size * 1e-5)
