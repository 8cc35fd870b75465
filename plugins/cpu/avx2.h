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

struct WideDot {
  static constexpr int INPUTS = 2;
  using Sum = Ints;

  static INLINE void arrange(int16_t*, int) {}
  static INLINE __m256i weights(const char* at, int part) {
    return _mm256_cvtepi8_epi16(load<__m128i>(at + 2 * LANES * part));
  }
  static INLINE __m256i levels(const int16_t* at) { return _mm256_set1_epi32(load<int32_t>(at)); }
  static INLINE void add(Sum& sum, __m256i w, __m256i x) {
    sum += Ints(_mm256_madd_epi16(w, x));
    KEEP(sum);
  }
  static INLINE Ints total(Sum sum) { return sum; }
};

struct NarrowDot {
  // Exact: in a group a lane takes 16 products, and 16 * 15 * 127 is below 2^15.
  typedef int16_t Sum __attribute__((vector_size(32)));

  static INLINE void add(Sum& sum, Words nibbles, Ints x) {
    sum += Sum(_mm256_maddubs_epi16(__m256i(nibbles), __m256i(x)));
    KEEP(sum);
  }
  static INLINE Ints total(Sum sum) {
    return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
  }
};

}  // namespace ISA
