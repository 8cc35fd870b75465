// Reductions over a row of scores.
#pragma once
#include "simd.h"

namespace ISA {

inline float largest(const float* x, int size) {
  Floats tops = splat(-INFINITY);
  for (int i = 0; i < size; i += LANES) tops = max(tops, load_some(x + i, size - i, -INFINITY));
  return max_of(tops);
}

// The sum of exp(x - top) over all x at or above `cut`.
inline float mass_above(const float* x, int size, float top, float cut) {
  Floats total = {};
  for (int i = 0; i < size; i += LANES) {
    const Floats part = load_some(x + i, size - i, -INFINITY);
    accumulate(total, part >= cut ? exp(part - top) : Floats{});
  }
  return sum_of(total);
}

// The logarithm of what a softmax divides by.
inline float log_total(const float* x, int size) {
  const float top = largest(x, size);
  return top + std::log(mass_above(x, size, top, -INFINITY));
}

}  // namespace ISA
