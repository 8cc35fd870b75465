// The primitives on x86 with AVX-512 and VNNI. portable.h says what each must do.
#pragma once
#include <immintrin.h>

namespace ISA {

// Tuned on Zen 5.
constexpr int LANES = 16, SUMS = 16, FEW_ROWS = 2, PREFETCH_LEVEL = 3;
constexpr Pattern FEW = {1, 8192}, MANY = {2, 8192};
#include "vectors.h"
#include "avx512_floats.h"

struct WideDot {
  static constexpr int INPUTS = 2;
  using Sum = __m512i;

  static INLINE void arrange(int16_t*, int) {}
  static INLINE __m512i weights(const char* at, int) {
    return _mm512_cvtepi8_epi16(load<__m256i>(at));
  }
  static INLINE __m512i levels(const int16_t* at) { return _mm512_set1_epi32(load<int32_t>(at)); }
  static INLINE void add(Sum& sum, __m512i w, __m512i x) {
    sum = _mm512_dpwssd_epi32(sum, w, x);
    KEEP(sum);
  }
  static INLINE Ints total(Sum sum) { return Ints(sum); }
};

struct ByteDot {
  static constexpr int BIAS = 128, RUNNING = 12;  // which leaves registers for as many totals

  static INLINE __m512i weights(const char* at) { return load<__m512i>(at); }
  static INLINE void add(Ints& sum, __m512i w, Ints x) {
    sum = Ints(_mm512_dpbusd_epi32(__m512i(sum), w, __m512i(x)));
    KEEP(sum);
  }
};

struct NarrowDot {
  using Sum = __m512i;

  static INLINE void add(Sum& sum, Words nibbles, Ints x) {
    sum = _mm512_dpbusd_epi32(sum, __m512i(nibbles), __m512i(x));
    KEEP(sum);
  }
  static INLINE Ints total(Sum sum) { return Ints(sum); }
};

}  // namespace ISA
