// What the formats share: a place in the panels, and scales.
#pragma once
#include "simd.h"

namespace ISA {

constexpr int LINE = 64;  // bytes in a cache line

// Where a thread is in the P panels that it reads side by side.
template <int P>
struct Reading {
  const char* panels[P];
  size_t at;     // of the present group
  size_t ahead;  // what to prefetch next
  int step;      // how far `ahead` moves for each line consumed

  // The group of the panel that the tile's vector `v` belongs to.
  INLINE const char* group(int v) const { return panels[v / PARTS] + at; }
  INLINE void prefetch_line() {
    EACH(p, P) prefetch(panels[p] + ahead);
    ahead += step;
  }
  // Scales fill half a line, so every other group has one more to fetch.
  INLINE void prefetch_scales() {
    EACH(p, P) prefetch(panels[p] + ahead);
    ahead += step / 2;
  }
};

// Scales `SIZE` floats so that the largest becomes `limit`, and returns the scale to undo that.
template <int SIZE, class Level>
INLINE float quantize(const float* x, float limit, Level* levels) {
  Floats top = {}, poison = {};
  for (int i = 0; i < SIZE; i += LANES) {
    top = max(top, abs(load<Floats>(x + i)));
    poison += load<Floats>(x + i) * 0.0f;  // a NaN or infinity must reach the logits
  }
  const float largest = max_of(top), factor = largest > 1e-30f ? limit / largest : 0;
  typedef Level Levels __attribute__((vector_size(LANES * sizeof(Level))));
  for (int i = 0; i < SIZE; i += LANES)
    store(levels + i, __builtin_convertvector(to_nearest(load<Floats>(x + i) * factor), Levels));
  return largest / limit + sum_of(poison);
}

// The fp16 scales that end a block of `BLOCK` bytes.
template <int BLOCK>
INLINE Floats scales_of(const char* block, int part) {
  return load_halves(block + BLOCK - (PANEL - part * LANES) * sizeof(Half));
}

// Group: [16 runs of 4 inputs][16 outputs][4] bytes, each plus 128, then 16 fp16 scales.
struct BytePanels {
  static constexpr int GROUP = 64, BLOCK = GROUP * PANEL + PANEL * sizeof(Half);
  static constexpr int FEW_STREAMS = FEW.streams;

  // The four inputs from `input` on, for the tile's vector `v`.
  template <int P>
  static INLINE const char* four(const Reading<P>& reading, int v, size_t input) {
    return reading.group(v) + input * PANEL + v % PARTS * sizeof(Words);
  }
  static float weight(const char* block, int lane, int input) {
    const int level = uint8_t(block[input / 4 * LINE + lane * 4 + input % 4]) - 128;
    return level * scales_of<BLOCK>(block, lane / LANES)[lane % LANES];
  }
};

}  // namespace ISA
