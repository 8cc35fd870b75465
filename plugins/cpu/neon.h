// The primitives on 64-bit Arm with dot products. portable.h says what each must do.
#pragma once
#include <arm_neon.h>

namespace ISA {

// Chosen to fill the registers. Not tuned on hardware.
constexpr int LANES = 4, SUMS = 24, FEW_ROWS = 1, PREFETCH_LEVEL = 2;
constexpr Pattern FEW = {2, 2048}, MANY = {1, 2048};
#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Ints to_nearest(Floats x) { return vcvtnq_s32_f32(x); }
INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE void store_halves(Half* to, Floats x) { store(to, vcvt_f16_f32(x)); }

// Only bytes have a dot product, so a level is split into two signed ones: 256 * high + low.
struct WideDot {
  static constexpr int INPUTS = 4;
  struct Sum {
    int32x4_t high, low;
  };

  static INLINE void arrange(int16_t* levels, int count) {
    for (int i = 0; i < count; i += INPUTS) {
      const int16x4_t four = vld1_s16(levels + i);
      const int16x8_t bytes = vcombine_s16(vrshr_n_s16(four, 8), four);
      store(levels + i, vmovn_s16(bytes));
    }
  }
  static INLINE int8x16_t weights(const char* at, int part) {
    const char* pairs = at + part / 2 * 16;
    const int16x8_t first = load<int16x8_t>(pairs), second = load<int16x8_t>(pairs + 2 * PANEL);
    return vreinterpretq_s8_s16(part % 2 ? vzip2q_s16(first, second) : vzip1q_s16(first, second));
  }
  static INLINE int8x8_t levels(const int16_t* at) { return load<int8x8_t>(at); }
  static INLINE void add(Sum& sum, int8x16_t w, int8x8_t x) {
    sum.high = vdotq_lane_s32(sum.high, w, x, 0);
    sum.low = vdotq_lane_s32(sum.low, w, x, 1);
  }
  static INLINE Ints total(Sum sum) { return vmlaq_n_s32(sum.low, sum.high, 256); }
};

// Both sides of its dot product are signed, so the weights' bias is taken off again.
struct ByteDot {
  static constexpr int BIAS = 0, RUNNING = SUMS;

  static INLINE int8x16_t weights(const char* at) {
    return vreinterpretq_s8_u32(load<Words>(at) ^ 0x80808080);
  }
  static INLINE void add(Ints& sum, int8x16_t w, Ints x) {
    sum = vdotq_s32(sum, w, vreinterpretq_s8_s32(x));
  }
};

struct NarrowDot {
  using Sum = int32x4_t;

  static INLINE void add(Sum& sum, Words nibbles, Ints x) {
    sum = vdotq_s32(sum, vreinterpretq_s8_u32(nibbles), vreinterpretq_s8_s32(x));
  }
  static INLINE Ints total(Sum sum) { return sum; }
};

}  // namespace ISA
