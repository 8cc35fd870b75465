// What kernels compute with: the primitives of one instruction set, and what is built on them.
//
// Plain arithmetic comes from the compiler's vector types. It is never fused or reordered
// (-ffp-contract=off), so a sum's bits depend only on the order in which a kernel writes it.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#define INLINE inline __attribute__((always_inline))
// A loop over a tile's rows or vectors, whose sums stay in registers only if it is unrolled.
#define EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)

// How a thread reads weights: so many panels side by side, prefetching so many bytes ahead.
struct Pattern {
  int streams, ahead;
};

#define QUOTE(text) #text
#define HEADER_OF(isa) QUOTE(isa.h)
#include HEADER_OF(ISA)

namespace ISA {

INLINE void prefetch(const void* at) { __builtin_prefetch(at, 0, PREFETCH_LEVEL); }
INLINE Floats to_float(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

INLINE void accumulate(Floats& total, Floats x) {
  add_in_order(x, [&](Floats part) { total += part; });
}

// Combines the lanes in pairs, halving their number each time.
template <int COUNT, class T, class Combine>
INLINE T fold(const T* lanes, Combine combine) {
  if constexpr (COUNT == 2) {
    return combine(lanes[0], lanes[1]);
  } else {
    typedef T Part __attribute__((vector_size(COUNT / 2 * sizeof(T))));
    T fewer[COUNT / 2];
    store(fewer, combine(load<Part>(lanes), load<Part>(lanes + COUNT / 2)));
    return fold<COUNT / 2>(fewer, combine);
  }
}
INLINE float sum_of(Floats x) {
  return fold<LANES>(reinterpret_cast<const float*>(&x), [](auto a, auto b) { return a + b; });
}
INLINE float max_of(Floats x) {
  const auto greater = [](auto a, auto b) { return a > b ? a : b; };
  return fold<LANES>(reinterpret_cast<const float*>(&x), greater);
}

// The first `count` floats, and `rest` in the other lanes.
INLINE Floats load_some(const float* from, int count, float rest) {
  if (count >= LANES) return load<Floats>(from);
  float lanes[LANES];
  store(lanes, splat(rest));
  std::memcpy(lanes, from, count * sizeof(float));
  return load<Floats>(lanes);
}
INLINE void store_some(float* to, int count, Floats x) {
  if (count >= LANES) return store(to, x);
  float lanes[LANES];
  store(lanes, x);
  std::memcpy(to, lanes, count * sizeof(float));
}

// e^x to about an ulp: exactly 1 at 0, and exactly 0 below -87. NaN stays NaN.
INLINE Floats exp(Floats x) {
  const Floats bounded = x > 88.0f ? splat(88.0f) : max(splat(-87.0f), x);
  const Ints twos = to_nearest(bounded * 1.442695041f);
  // ln 2 in two parts, the first short enough that its product is exact.
  const Floats r = (bounded - to_float(twos) * 0.693359375f) + to_float(twos) * 2.12194440e-4f;
  Floats series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = fma(series, r, splat(term));
  return x < -87.0f ? Floats{} : series * Floats(((twos + 127) & 0xff) << 23);
}

// x * sigmoid(of): SiLU, if `of` is x.
INLINE Floats swish(Floats x, Floats of) { return x / (1.0f + exp(-of)); }
// In its tanh form.
INLINE Floats gelu(Floats x) { return swish(x, 1.595769122f * (x + 0.044715f * x * x * x)); }

// What an RMS norm multiplies `x` by, before its gain.
INLINE float inverse_rms(const float* x, int size, float eps) {
  Floats squares = {};
  const auto add = [&](Floats part) { squares = fma(part, part, squares); };
  for (int i = 0; i < size; i += LANES) add_in_order(load_some(x + i, size - i, 0), add);
  return 1 / std::sqrt(sum_of(squares) / float(size) + eps);
}

}  // namespace ISA
