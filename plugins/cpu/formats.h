// The weight formats, as pack.cpp lays them out.
//
// A matrix is a run of panels. A panel holds 16 outputs, one to a lane, in reading order, so a
// thread reads straight through and never sums across lanes. Each format offers:
//
//   GROUP, BLOCK     the inputs that it takes at a time, and their bytes in a panel
//   Prepared         a group of one row's activations, as `prepare` makes it
//   ROWS             the most rows that the registers hold
//   FEW_STREAMS      how many panels to read side by side for up to FEW_ROWS rows
//   multiply<R, P>   adds one group of P panels times R rows to their totals; an output's
//                    arithmetic is the same for every R and P
//   weight           one element, for the embedding
#pragma once
#include <stdexcept>

#include "panels.h"
#include "tape.h"
#ifdef SUMS_PAIRS
#include "w8a8_pairs.h"
#else
#include "w8a8.h"
#endif

namespace ISA {

// Group: two inputs of 16 outputs, as floats of some width. Activations stay fp32.
template <class Decode>
struct Unscaled {
  static constexpr int GROUP = 2, BLOCK = GROUP * PANEL * Decode::BYTES;
  static constexpr int ROWS = SUMS / (MANY.streams * PARTS);
  // One running sum cannot keep up with memory, as each step waits for the last.
  static constexpr int FEW_STREAMS = PARTS == 1 ? 2 : FEW.streams;
  struct Prepared {
    float values[GROUP];
  };

  static INLINE void prepare(const float* x, Prepared& to) { to = load<Prepared>(x); }

  template <int R, int P, int V = P * PARTS>
  static INLINE void multiply(Reading<P>& reading, const Prepared* rows, Floats (&totals)[R][V]) {
    EACH(line, BLOCK / LINE) reading.prefetch_line();
    EACH(input, GROUP) {
      Floats weights[V];
      EACH(v, V) weights[v] = Decode::part(reading.group(v), input, v % PARTS);
      EACH(r, R) {
        const Floats x = splat(rows[r].values[input]);
        EACH(v, V) totals[r][v] = fma(weights[v], x, totals[r][v]);
      }
    }
  }

  static float weight(const char* block, int lane, int input) {
    return Decode::part(block, input, lane / LANES)[lane % LANES];
  }
};

// [16 outputs][2 inputs]: the inputs share a word, so each costs one instruction.
struct DecodeBf16 {
  static constexpr int BYTES = 2;
  static INLINE Floats part(const char* block, int input, int part) {
    const Words both = load<Words>(block + part * sizeof(Words));
    return Floats(input ? both & 0xffff0000 : both << 16);
  }
};
// These two are [2 inputs][16 outputs].
struct DecodeFp16 {
  static constexpr int BYTES = 2;
  static INLINE Floats part(const char* block, int input, int part) {
    return load_halves(block + (input * PANEL + part * LANES) * BYTES);
  }
};
struct DecodeFp32 {
  static constexpr int BYTES = 4;
  static INLINE Floats part(const char* block, int input, int part) {
    return load<Floats>(block + (input * PANEL + part * LANES) * BYTES);
  }
};

// Group: [32 input pairs][16 outputs][2] bytes, then 16 fp16 scales.
// Activations get 16 bits, which makes their rounding negligible beside the weights'.
struct Int8 {
  static constexpr int GROUP = 64, BLOCK = GROUP * PANEL + PANEL * sizeof(Half);
  static constexpr int ROWS = SUMS * sizeof(Ints) / sizeof(WideDot::Sum) / (MANY.streams * PARTS);
  static constexpr int FEW_STREAMS = FEW.streams;
  // The greatest level whose two bytes can both be signed. 64 * 128 * 32639 is below 2^31.
  static constexpr float LIMIT = 127 * 256 + 127;
  struct Prepared {
    int16_t levels[GROUP];
    float scale;
  };

  static INLINE void prepare(const float* x, Prepared& to) {
    to.scale = quantize<GROUP>(x, LIMIT, to.levels);
    WideDot::arrange(to.levels, GROUP);
  }

  template <int R, int P, int V = P * PARTS>
  static INLINE void multiply(Reading<P>& reading, const Prepared* rows, Floats (&totals)[R][V]) {
    // Integer sums are exact, so a small tile may split each in two, to overlap their latency.
    constexpr int TURNS = LINE / PANEL / WideDot::INPUTS, WAYS = R * V < 4 ? TURNS : 1;
    WideDot::Sum sums[R][V][WAYS] = {};
    for (int first = 0; first < GROUP; first += LINE / PANEL) {
      reading.prefetch_line();
      EACH(turn, TURNS) {
        const int input = first + turn * WideDot::INPUTS;
        decltype(WideDot::weights(nullptr, 0)) weights[V];
        EACH(v, V) weights[v] = WideDot::weights(reading.group(v) + input * PANEL, v % PARTS);
        EACH(r, R) {
          const auto x = WideDot::levels(rows[r].levels + input);
          EACH(v, V) WideDot::add(sums[r][v][turn % WAYS], weights[v], x);
        }
      }
    }
    reading.prefetch_scales();
    EACH(v, V) {
      const Floats scales = scales_of<BLOCK>(reading.group(v), v % PARTS);
      EACH(r, R) {
        Ints sum = {};
        EACH(way, WAYS) sum += WideDot::total(sums[r][v][way]);
        totals[r][v] = fma(to_float(sum), scales * rows[r].scale, totals[r][v]);
      }
    }
  }

  static float weight(const char* block, int lane, int input) {
    const int8_t level = block[(input / 2 * PANEL + lane) * 2 + input % 2];
    return level * scales_of<BLOCK>(block, lane / LANES)[lane % LANES];
  }
};

// Group: [4 runs of 8 inputs][16 outputs][4] bytes, then 16 fp16 scales. A byte holds input i of
// its run in the low bits and input i + 4 in the high bits, each plus 8.
struct Int4 {
  static constexpr int GROUP = 32, BLOCK = GROUP * PANEL / 2 + PANEL * sizeof(Half);
  static constexpr int ROWS = SUMS / (MANY.streams * PARTS);
  static constexpr int FEW_STREAMS = FEW.streams;
  struct Prepared {
    int8_t levels[GROUP];
    float scale;
    int32_t offset;  // what the weights' added 8 contributes
  };

  static INLINE void prepare(const float* x, Prepared& to) {
    to.scale = quantize<GROUP>(x, 127, to.levels);
    int32_t sum = 0;
    for (int8_t level : to.levels) sum += level;
    to.offset = 8 * sum;
  }

  template <int R, int P, int V = P * PARTS>
  static INLINE void multiply(Reading<P>& reading, const Prepared* rows, Floats (&totals)[R][V]) {
    NarrowDot::Sum sums[R][V] = {};
    EACH(run, 4) {
      reading.prefetch_line();
      EACH(high, 2) {
        Words nibbles[V];
        EACH(v, V) {
          const Words both = load<Words>(reading.group(v) + run * LINE + v % PARTS * sizeof(Words));
          nibbles[v] = both >> 4 * high & 0x0f0f0f0f;
        }
        EACH(r, R) {
          const Ints x = splat(load<int32_t>(rows[r].levels + 8 * run + 4 * high));
          EACH(v, V) NarrowDot::add(sums[r][v], nibbles[v], x);
        }
      }
    }
    reading.prefetch_scales();
    EACH(v, V) {
      const Floats scales = scales_of<BLOCK>(reading.group(v), v % PARTS);
      EACH(r, R) {
        const Floats sum = to_float(NarrowDot::total(sums[r][v]) - rows[r].offset);
        totals[r][v] = fma(sum, scales * rows[r].scale, totals[r][v]);
      }
    }
  }

  static float weight(const char* block, int lane, int input) {
    const uint8_t both = block[input / 8 * LINE + lane * 4 + input % 4];
    const int level = (input % 8 < 4 ? both & 15 : both >> 4) - 8;
    return level * scales_of<BLOCK>(block, lane / LANES)[lane % LANES];
  }
};

// Calls `use` with a value of the type that implements the named format.
template <class Use>
void with_format(const std::string& format, Use use) {
  if (format == "bf16") return use(Unscaled<DecodeBf16>{});
  if (format == "fp16") return use(Unscaled<DecodeFp16>{});
  if (format == "fp32") return use(Unscaled<DecodeFp32>{});
  if (format == "int8") return use(Int8{});
  if (format == "w8a8") return use(W8A8{});
  if (format == "int4") return use(Int4{});
  throw std::invalid_argument("no kernel for the weight format " + format);
}

}  // namespace ISA
