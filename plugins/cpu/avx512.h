// The primitives on x86 with AVX-512 and VNNI. portable.h says what each must do.
#pragma once
#include <immintrin.h>

namespace ISA {

// Tuned on Zen 5.
constexpr int LANES = 16, SUMS = 16, FEW_ROWS = 2, PREFETCH_LEVEL = 3;
constexpr Pattern FEW = {1, 8192}, MANY = {2, 8192};
#include "vectors.h"

// Pins a running sum to its register. Otherwise GCC moves the sums about between products.
#ifdef __AVX512F__
#define KEEP(sum) asm("" : "+v"(sum))
#else
#define KEEP(sum)  // the intrinsics are emulated
#endif

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Ints to_nearest(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }
INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_halves(Half* to, Floats x) {
  for (int i = 0; i < LANES; i += 8) {
    const __m256 part = load<__m256>(reinterpret_cast<const float*>(&x) + i);
    store(to + i, _mm256_cvtps_ph(part, _MM_FROUND_TO_NEAREST_INT));
  }
}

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

struct NarrowDot {
  using Sum = __m512i;

  static INLINE void add(Sum& sum, Words nibbles, Ints x) {
    sum = _mm512_dpbusd_epi32(sum, __m512i(nibbles), __m512i(x));
    KEEP(sum);
  }
  static INLINE Ints total(Sum sum) { return Ints(sum); }
};

}  // namespace ISA
