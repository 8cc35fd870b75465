// The primitives on x86 with AVX2, FMA and F16C. portable.h says what each must do.
#pragma once
#include <immintrin.h>

namespace ISA {

// Tuned on Zen 3, which follows two streams faster when it is left alone.
constexpr int LANES = 8, SUMS = 12, FEW_ROWS = 2, PREFETCH_LEVEL = 2;
constexpr Pattern FEW = {2, 0}, MANY = {1, 2048};
#include "vectors.h"

// Pins a running integer sum to its register. Otherwise GCC reassociates the sum and spills.
#define KEEP(sum) asm("" : "+x"(sum))

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints to_nearest(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }
INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_halves(Half* to, Floats x) {
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Words widen_bytes(const char* at) { return Words(_mm256_cvtepi8_epi16(load<__m128i>(at))); }
INLINE Words multiply_bytes(Words a, Ints b) {
  return Words(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
INLINE Ints multiply_shorts(Words a, Ints b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
INLINE Floats swap_neighbours(Floats x) { return _mm256_permute_ps(x, 0xb1); }
INLINE Floats swap_fours(Floats x) { return _mm256_permute2f128_ps(x, x, 1); }
#include "pairs.h"

}  // namespace ISA
