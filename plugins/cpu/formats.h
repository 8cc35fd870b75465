// The weight formats, as graphs/backends/cpu_packing.py lays them out.
//
// A matrix is a run of panels. A panel holds 16 outputs, one to a lane, in reading order, so a
// thread reads straight through and never sums across lanes. Each format offers:
//
//   panel_bytes, row_bytes   the size of a panel, and of one prepared row of activations
//   prepare                  puts a row of activations into the form that `multiply` wants
//   multiply<R, P>           P panels times R rows, into out[panel * R + row]; an output's
//                            arithmetic is the same for every R and P
//   PAIRED_ROWS              up to this many rows, memory is the limit, and two panels are read
//   weight                   one element, for the embedding
#pragma once
#include <stdexcept>

#include "simd.h"
#include "tape.h"

namespace ISA {

constexpr int PANEL = 16;

// How weights are fetched. One panel is prefetched for; a pair is two streams, which the hardware
// follows faster when left alone.
struct Reading {
  const char* ahead;
  int step;    // how far `ahead` moves for each 64 bytes consumed
  size_t gap;  // between the panels of a pair

  template <int P>
  INLINE void line() {
    if (P > 1) return;
    __builtin_prefetch(ahead, 0, 2);
    ahead += step;
  }
};

// Scales `SIZE` floats so that the largest becomes `limit`, and returns the scale to undo that.
template <int SIZE, class Level>
INLINE float quantize(const float* x, float limit, Level* levels) {
  F8 top = {}, poison = {};
  for (int i = 0; i < SIZE; i += 8) {
    top = max(top, abs(load<F8>(x + i)));
    poison += load<F8>(x + i) * 0.0f;  // a NaN or infinity must reach the logits, not round away
  }
  const float largest = max_of(top), factor = largest > 1e-30f ? limit / largest : 0;
  typedef Level Levels __attribute__((vector_size(8 * sizeof(Level))));
  for (int i = 0; i < SIZE; i += 8)
    store(levels + i, __builtin_convertvector(to_nearest(load<F8>(x + i) * factor), Levels));
  return largest / limit + sum_of(poison);
}

// Panel: [inputs][16] floats of some width. Activations stay fp32.
template <class Decode>
struct Floats {
  static constexpr int GROUP = 2, STRIDE = Decode::BYTES * PANEL, MOST_ROWS = 6, PAIRED_ROWS = 2;

  static size_t panel_bytes(int groups) { return size_t(groups) * GROUP * STRIDE; }
  static size_t row_bytes(int groups) { return size_t(groups) * GROUP * sizeof(float); }
  static void prepare(const float* x, int groups, char* to) { std::memcpy(to, x, row_bytes(groups)); }

  template <int R, int P>
  static void multiply(const char* panel, int groups, const char* rows, size_t stride, Reading reading,
                       F8 (*out)[2]) {
    F8 sums[P * R][2] = {};
    for (int group = 0; group < groups; group++) {
      for (int line = 0; line < GROUP * STRIDE / 64; line++) reading.line<P>();
      for (int i = 0; i < GROUP; i++, panel += STRIDE, rows += sizeof(float)) {
        for (int p = 0; p < P; p++) {
          const char* weights = panel + p * reading.gap;
          const F8 low = Decode::half(weights, 0), high = Decode::half(weights, 1);
          for (int r = 0; r < R; r++) {
            const F8 x = splat(load<float>(rows + r * stride));
            sums[p * R + r][0] = fma(low, x, sums[p * R + r][0]);
            sums[p * R + r][1] = fma(high, x, sums[p * R + r][1]);
          }
        }
      }
    }
    for (int i = 0; i < P * R; i++) out[i][0] = sums[i][0], out[i][1] = sums[i][1];
  }

  static float weight(const char* panel, int lane, int input) {
    return Decode::half(panel + size_t(input) * STRIDE, lane / 8)[lane % 8];
  }
};

// Outputs i and i + 8 share a word, so each half costs one instruction.
struct DecodeBf16 {
  static constexpr int BYTES = 2;
  static INLINE F8 half(const char* at, int which) {
    typedef uint32_t Words __attribute__((vector_size(32)));
    return F8(which ? load<Words>(at) & 0xffff0000 : load<Words>(at) << 16);
  }
};
struct DecodeFp16 {
  static constexpr int BYTES = 2;
  static INLINE F8 half(const char* at, int which) { return load_halves(at + 16 * which); }
};
struct DecodeFp32 {
  static constexpr int BYTES = 4;
  static INLINE F8 half(const char* at, int which) { return load<F8>(at + 32 * which); }
};

// Group: [32 input pairs][16 outputs][2] bytes, then 16 fp16 scales.
// Activations get 16 bits, which makes their rounding negligible beside the weights'.
struct Int8 {
  static constexpr int GROUP = 64, BLOCK = GROUP * PANEL + 32, MOST_ROWS = 6, PAIRED_ROWS = 2;
  struct Prepared {
    int16_t levels[GROUP];
    float scale;
  };

  static size_t panel_bytes(int groups) { return size_t(groups) * BLOCK; }
  static size_t row_bytes(int groups) { return groups * sizeof(Prepared); }
  static void prepare(const float* x, int groups, char* to) {
    Prepared* row = reinterpret_cast<Prepared*>(to);
    for (int group = 0; group < groups; group++)
      row[group].scale = quantize<GROUP>(x + group * GROUP, 32767, row[group].levels);
  }

  template <int R, int P>
  static void multiply(const char* panel, int groups, const char* rows, size_t stride, Reading reading,
                       F8 (*out)[2]) {
    for (int i = 0; i < P * R; i++) out[i][0] = out[i][1] = F8{};
    for (int group = 0; group < groups; group++, panel += BLOCK, rows += sizeof(Prepared)) {
      I8 sums[P * R][2] = {};  // exact: 64 * 127 * 32767 is below 2^31
#pragma GCC unroll 16
      for (int line = 0; line < GROUP / 4; line++) {
        reading.line<P>();
#pragma GCC unroll 2
        for (int p = 0; p < P; p++)
          add_line<R>(panel + p * reading.gap + 64 * line, rows + 8 * line, stride, sums + p * R);
      }
      if (group % 2) reading.line<P>();  // the scales of two groups
      for (int p = 0; p < P; p++) {
        for (int half = 0; half < 2; half++) {
          const F8 scales = load_halves(panel + p * reading.gap + GROUP * PANEL + 16 * half);
          for (int r = 0, i = p * R; r < R; r++, i++) {
            const float scale = reinterpret_cast<const Prepared*>(rows + r * stride)->scale;
            out[i][half] = fma(to_float(sums[i][half]), scales * scale, out[i][half]);
          }
        }
      }
    }
  }

  // Four inputs of all sixteen outputs.
  template <int R>
  static INLINE void add_line(const char* weights, const char* rows, size_t stride, I8 (*sums)[2]) {
#pragma GCC unroll 2
    for (int pair = 0; pair < 2; pair++) {
      const S16 low = load_bytes(weights + 32 * pair), high = load_bytes(weights + 32 * pair + 16);
      for (int r = 0; r < R; r++) {
        const S16 x = S16(splat(load<int32_t>(rows + r * stride + 4 * pair)));
        sums[r][0] += dot_pairs(low, x);
        sums[r][1] += dot_pairs(high, x);
        KEEP(sums[r][0]);
        KEEP(sums[r][1]);
      }
    }
  }

  static float weight(const char* panel, int lane, int input) {
    const char* block = panel + size_t(input / GROUP) * BLOCK;
    const int8_t level = block[input % GROUP / 2 * 32 + lane * 2 + input % 2];
    return level * load_halves(block + GROUP * PANEL + lane / 8 * 16)[lane % 8];
  }
};

// Group: [2 halves][4 runs of 8 inputs][8 outputs][4] bytes, then 16 fp16 scales. A byte holds
// input i of its run in the low bits and input i + 4 in the high bits, each plus 8.
struct Int4 {
  static constexpr int GROUP = 32, BLOCK = GROUP * PANEL / 2 + 32, MOST_ROWS = 6, PAIRED_ROWS = 0;
  struct Prepared {
    int8_t levels[GROUP];
    float scale;
    int32_t offset;  // what the weights' added 8 contributes
  };

  static size_t panel_bytes(int groups) { return size_t(groups) * BLOCK; }
  static size_t row_bytes(int groups) { return groups * sizeof(Prepared); }
  static void prepare(const float* x, int groups, char* to) {
    Prepared* row = reinterpret_cast<Prepared*>(to);
    for (int group = 0; group < groups; group++) {
      row[group].scale = quantize<GROUP>(x + group * GROUP, 127, row[group].levels);
      int32_t sum = 0;
      for (int8_t level : row[group].levels) sum += level;
      row[group].offset = 8 * sum;
    }
  }

  template <int R, int P>
  static void multiply(const char* panel, int groups, const char* rows, size_t stride, Reading reading,
                       F8 (*out)[2]) {
    static_assert(P == 1);
    for (int r = 0; r < R; r++) out[r][0] = out[r][1] = F8{};
    for (int group = 0; group < groups; group++, panel += BLOCK, rows += sizeof(Prepared)) {
      for (int line = 0; line < 4 + group % 2; line++) reading.line<P>();
#pragma GCC unroll 1
      for (int half = 0; half < 2; half++) {
        S16 sums[R] = {};  // exact: a lane takes 16 products, and 16 * 15 * 127 is below 2^15
        for (int run = 0; run < 4; run++) {
          const U32 both = load<U32>(panel + 128 * half + 32 * run);
          const U32 low = both & 15, high = U32(S16(both) >> 4) & 15;
          for (int r = 0; r < R; r++) {
            const char* x = rows + r * stride + 8 * run;
            sums[r] += dot_pairs(low, U32(splat(load<int32_t>(x))));
            sums[r] += dot_pairs(high, U32(splat(load<int32_t>(x + 4))));
            KEEP(sums[r]);
          }
        }
        const F8 scales = load_halves(panel + GROUP * PANEL / 2 + 16 * half);
        for (int r = 0; r < R; r++) {
          const Prepared* x = reinterpret_cast<const Prepared*>(rows + r * stride);
          const I8 sum = dot_pairs(sums[r], S16{} + 1) - x->offset;
          out[r][half] = fma(to_float(sum), scales * x->scale, out[r][half]);
        }
      }
    }
  }

  static float weight(const char* panel, int lane, int input) {
    const char* block = panel + size_t(input / GROUP) * BLOCK;
    const uint8_t both = block[lane / 8 * 128 + input % GROUP / 8 * 32 + lane % 8 * 4 + input % 4];
    const int level = (input % 8 < 4 ? both & 15 : both >> 4) - 8;
    return level * load_halves(block + GROUP * PANEL / 2 + lane / 8 * 16)[lane % 8];
  }
};

// Calls `use` with a value of the type that implements the named format.
template <class Use>
void with_format(const std::string& format, Use use) {
  if (format == "bf16") return use(Floats<DecodeBf16>{});
  if (format == "fp16") return use(Floats<DecodeFp16>{});
  if (format == "fp32") return use(Floats<DecodeFp32>{});
  if (format == "int8") return use(Int8{});
  if (format == "int4") return use(Int4{});
  throw std::invalid_argument("no kernel for the weight format " + format);
}

}  // namespace ISA
