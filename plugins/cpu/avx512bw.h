// The primitives on x86 with AVX-512 but no VNNI. portable.h says what each must do.
#pragma once
#include <immintrin.h>

namespace ISA {

// Tuned on Skylake.
constexpr int LANES = 16, SUMS = 16, FEW_ROWS = 2, PREFETCH_LEVEL = 3;
constexpr Pattern FEW = {2, 2048}, MANY = {2, 2048};
#include "vectors.h"
#include "avx512_floats.h"

// Sums run in eight lanes, so that a bundle gives the same bits with these kernels as with AVX2's.
template <class Add>
INLINE void add_in_order(Floats x, Add add) {
  add(_mm512_maskz_mov_ps(0xff, x));
  add(_mm512_maskz_shuffle_f32x4(0xff, x, x, 0xee));
}

INLINE Words widen_bytes(const char* at) { return Words(_mm512_cvtepi8_epi16(load<__m256i>(at))); }
INLINE Words multiply_bytes(Words a, Ints b) {
  return Words(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}
INLINE Ints multiply_shorts(Words a, Ints b) {
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
INLINE Floats swap_neighbours(Floats x) { return _mm512_permute_ps(x, 0xb1); }
INLINE Floats swap_fours(Floats x) { return _mm512_shuffle_f32x4(x, x, 0xb1); }
#include "pairs.h"

}  // namespace ISA
