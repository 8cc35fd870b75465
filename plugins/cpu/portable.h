// The primitives that differ between instruction sets, written for any processor.
#pragma once

namespace ISA {

constexpr int LANES = 4;           // floats in a vector
constexpr int SUMS = 8;            // vectors that a kernel may keep running, beside its operands
constexpr int FEW_ROWS = 1;        // up to here memory alone is the limit
constexpr int PREFETCH_LEVEL = 2;  // the locality that __builtin_prefetch is given
constexpr Pattern FEW = {1, 2048}, MANY = {1, 2048};
#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) {
#ifdef __FP_FAST_FMAF
  for (int i = 0; i < LANES; i++) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

INLINE Ints to_nearest(Floats x) {
  const Floats shift = splat(0x1.8p23f);  // adding it leaves the rounded integer in the low bits
  return Ints(Words(x + shift) - Words(shift));
}

INLINE Floats load_halves(const void* from) {
  typedef Half Halves __attribute__((vector_size(2 * LANES)));
  const Ints bits = __builtin_convertvector(load<Halves>(from), Ints), rest = (bits & 0x7fff) << 13;
  const Ints special = ((bits & 0x7c00) == 0x7c00) & 0x7f800000;  // infinities and NaNs stay so
  const Floats magnitude = Floats(Ints(Floats(rest) * 0x1p112f) | special);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

INLINE Half to_half(float x) {
  const uint32_t sign = load<uint32_t>(&x) >> 16 & 0x8000;
  const float size = std::fabs(x);
  if (!(size < 65520.0f)) return Half(sign | (std::isnan(x) ? 0x7e00 : 0x7c00));
  if (size < 0x1p-14f) return Half(sign | uint32_t(std::nearbyint(size * 0x1p24f)));
  const uint32_t bits = load<uint32_t>(&size) - (112u << 23);
  return Half(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

INLINE void store_halves(Half* to, Floats x) {
  for (int i = 0; i < LANES; i++) to[i] = to_half(x[i]);
}

// Exact sums of 8-bit weights times 16-bit levels, one output to a lane.
struct WideDot {
  static constexpr int INPUTS = 2;  // taken by each `add`
  using Sum = Ints;
  struct Pair {
    Ints even, odd;
  };

  // Puts a group's levels, in place, into the form that `levels` reads.
  static INLINE void arrange(int16_t*, int) {}
  // One vector's part of a panel's next inputs, from [input pairs][PANEL][2] bytes.
  static INLINE Pair weights(const char* at, int part) {
    typedef int16_t Pairs __attribute__((vector_size(2 * LANES)));
    const Ints both = __builtin_convertvector(load<Pairs>(at + 2 * LANES * part), Ints);
    return {((both & 0xff) ^ 0x80) - 0x80, both >> 8};
  }
  static INLINE Pair levels(const int16_t* at) { return {splat(at[0]), splat(at[1])}; }
  static INLINE void add(Sum& sum, Pair w, Pair x) { sum += w.even * x.even + w.odd * x.odd; }
  static INLINE Ints total(Sum sum) { return sum; }
};

// Exact sums of 8-bit weights times 8-bit levels: in each lane, four of each.
struct ByteDot {
  static constexpr int BIAS = 0;        // what `weights` leaves of the 128 that is added to each
  static constexpr int RUNNING = SUMS;  // a tile's sums, each of which has a total beside it
  typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
  struct Bytes {
    Shorts even, odd;
  };

  static INLINE Bytes split(Shorts both) { return {((both & 0xff) ^ 0x80) - 0x80, both >> 8}; }
  static INLINE Bytes weights(const char* at) {
    return split(Shorts(load<Words>(at) ^ 0x80808080));
  }
  static INLINE void add(Ints& sum, Bytes w, Ints x) {
    const Bytes levels = split(Shorts(x));
    // 2 * 128 * 127 is below 2^15.
    const Ints pairs = Ints(w.even * levels.even + w.odd * levels.odd);
    sum += (((pairs & 0xffff) ^ 0x8000) - 0x8000) + (pairs >> 16);
  }
};

// Exact sums over a group of 32: in each lane, four bytes below 16 times four signed bytes.
struct NarrowDot {
  typedef int16_t Sum __attribute__((vector_size(4 * LANES)));

  static INLINE void add(Sum& sum, Words nibbles, Ints x) {
    const Sum w = Sum(nibbles), levels = Sum(x);
    sum += (w & 0xff) * (((levels & 0xff) ^ 0x80) - 0x80) + (w >> 8) * (levels >> 8);
  }
  static INLINE Ints total(Sum sum) {
    return (((Ints(sum) & 0xffff) ^ 0x8000) - 0x8000) + (Ints(sum) >> 16);
  }
};

}  // namespace ISA
