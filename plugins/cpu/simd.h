// The few primitives that differ between instruction sets. Kernels use nothing else.
//
// Plain arithmetic comes from the compiler's vector types. It is never fused or reordered
// (-ffp-contract=off), so a sum's bits depend only on the order in which a kernel writes it.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

namespace ISA {

using Half = uint16_t;  // the bits of an fp16
typedef float F8 __attribute__((vector_size(32)));
typedef int32_t I8 __attribute__((vector_size(32)));
typedef int16_t S16 __attribute__((vector_size(32)));
typedef uint8_t U32 __attribute__((vector_size(32)));

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}
INLINE F8 splat(float x) { return F8{x, x, x, x, x, x, x, x}; }
INLINE I8 splat(int32_t x) { return I8{x, x, x, x, x, x, x, x}; }
INLINE F8 to_float(I8 x) { return __builtin_convertvector(x, F8); }
INLINE F8 select(I8 mask, F8 yes, F8 no) { return F8((I8(yes) & mask) | (I8(no) & ~mask)); }
INLINE F8 abs(F8 x) { return F8(I8(x) & 0x7fffffff); }

#ifdef __AVX2__

// Pins a running integer sum to its register. Otherwise GCC reassociates the sum and spills.
#define KEEP(sum) asm("" : "+x"(sum))

INLINE F8 fma(F8 a, F8 b, F8 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE F8 max(F8 a, F8 b) { return _mm256_max_ps(a, b); }
INLINE I8 to_nearest(F8 x) { return I8(_mm256_cvtps_epi32(x)); }
INLINE F8 load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_halves(Half* to, F8 x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
// Sixteen signed bytes, widened.
INLINE S16 load_bytes(const void* from) { return S16(_mm256_cvtepi8_epi16(load<__m128i>(from))); }
// Multiply, and add neighbours. Neither saturates on the values that kernels pass.
INLINE I8 dot_pairs(S16 a, S16 b) { return I8(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
INLINE S16 dot_pairs(U32 a, U32 signed_b) {
  return S16(_mm256_maddubs_epi16(__m256i(a), __m256i(signed_b)));
}

#else

#define KEEP(sum)

#ifdef __FP_FAST_FMAF
INLINE F8 fma(F8 a, F8 b, F8 c) {
  for (int i = 0; i < 8; i++) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}
#else
INLINE F8 fma(F8 a, F8 b, F8 c) { return a * b + c; }
#endif
INLINE F8 max(F8 a, F8 b) { return select(a > b, a, b); }
INLINE I8 to_nearest(F8 x) {
  const F8 shift = splat(0x1.8p23f);  // adding it leaves the rounded integer in the low bits
  return I8(x + shift) - I8(shift);
}
INLINE F8 load_halves(const void* from) {
  typedef uint16_t H8 __attribute__((vector_size(16)));
  I8 bits = __builtin_convertvector(load<H8>(from), I8), rest = (bits & 0x7fff) << 13;
  I8 special = ((bits & 0x7c00) == 0x7c00) & 0x7f800000;  // infinities and NaNs stay so
  F8 magnitude = F8(I8(F8(rest) * 0x1p112f) | special);
  return select((bits & 0x8000) != 0, -magnitude, magnitude);
}
INLINE Half to_half(float x) {
  const uint32_t sign = load<uint32_t>(&x) >> 16 & 0x8000;
  const float size = std::fabs(x);
  if (!(size < 65520.0f)) return Half(sign | (std::isnan(x) ? 0x7e00 : 0x7c00));
  if (size < 0x1p-14f) return Half(sign | uint32_t(std::nearbyint(size * 0x1p24f)));
  const uint32_t bits = load<uint32_t>(&size) - (112u << 23);
  return Half(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}
INLINE void store_halves(Half* to, F8 x) {
  for (int i = 0; i < 8; i++) to[i] = to_half(x[i]);
}
INLINE S16 load_bytes(const void* from) {
  typedef int8_t B16 __attribute__((vector_size(16)));
  return __builtin_convertvector(load<B16>(from), S16);
}
INLINE I8 dot_pairs(S16 a, S16 b) {
  I8 sums;
  for (int i = 0; i < 8; i++) sums[i] = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  return sums;
}
INLINE S16 dot_pairs(U32 a, U32 signed_b) {
  const S16 even = (S16(a) & 0xff) * (((S16(signed_b) & 0xff) ^ 0x80) - 0x80);
  return even + (S16(a) >> 8 & 0xff) * (S16(signed_b) >> 8);
}

#endif

INLINE float sum_of(F8 x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }
INLINE float max_of(F8 x) {
  float top = x[0];
  for (int i = 1; i < 8; i++) top = x[i] > top ? x[i] : top;
  return top;
}

// The first `count` floats, and `rest` in the other lanes.
INLINE F8 load_some(const float* from, int count, float rest) {
  if (count >= 8) return load<F8>(from);
  F8 x = splat(rest);
  for (int i = 0; i < count; i++) x[i] = from[i];
  return x;
}
INLINE void store_some(float* to, int count, F8 x) {
  if (count >= 8) return store(to, x);
  for (int i = 0; i < count; i++) to[i] = x[i];
}

// e^x to about an ulp: exactly 1 at 0, and exactly 0 below -87. NaN stays NaN.
INLINE F8 exp(F8 x) {
  const F8 bounded = select(x > 88.0f, splat(88.0f), max(splat(-87.0f), x));
  const I8 twos = to_nearest(bounded * 1.442695041f);
  // ln 2 in two parts, the first short enough that its product is exact.
  const F8 r = (bounded - to_float(twos) * 0.693359375f) + to_float(twos) * 2.12194440e-4f;
  F8 series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = fma(series, r, splat(term));
  return select(x < -87.0f, F8{}, series * F8(((twos + 127) & 0xff) << 23));
}

// What an RMS norm multiplies `x` by, before its gain.
INLINE float inverse_rms(const float* x, int size, float eps) {
  F8 squares = {};
  for (int i = 0; i < size; i += 8) {
    const F8 part = load_some(x + i, size - i, 0);
    squares = fma(part, part, squares);
  }
  return 1 / std::sqrt(sum_of(squares) / float(size) + eps);
}

}  // namespace ISA
