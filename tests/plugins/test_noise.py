import numpy as np

from plugins.reference.noise import philox, to_uniform


def test_philox_gives_the_published_answers():
    ones = 0xFFFFFFFF
    assert philox((0, 0), (0, 0, 0, 0)) == 0x6627E8D5
    assert philox((ones, ones), (ones,) * 4) == 0x408F276D


def test_uniforms_never_reach_zero_or_one():
    least, most = to_uniform(np.array([0, 0xFFFFFFFF], np.uint64))
    assert least.dtype == np.float32 and 0 < least < most < 1
    assert -np.log(-np.log(most)) < 16.7, "the CPU kernel prunes by this bound"
