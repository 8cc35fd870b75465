// int8 weights times 8-bit activations on x86 without VNNI, where products are summed in shorts.
//
// A short takes the products of a set of four inputs: 0, 1, 4 and 5 of a run of eight, or 2, 3, 6
// and 7. A weight is a byte up to 255, so nothing overflows if a set's positive levels add up to
// at most 128, and its negative ones too. That costs a bit or two, which is more than won back:
// widening a short multiplies it anyway, so each set has a whole factor of its own for free.
#pragma once
#include <functional>

#include "panels.h"

namespace ISA {

struct W8A8 : BytePanels {
  static constexpr int ROWS = LANES / (MANY.streams * PARTS), RUN = 8;
  static constexpr float LIMIT = 126;  // rounding adds up to a half to each of four levels
  static constexpr float MOST_FACTOR = 4096;  // 16 sets * 128 * 128 * 4097 is below 2^31
  struct Prepared {
    int8_t levels[GROUP];
    int16_t factors[GROUP / 4];  // of each run's two sets
    float scale;                 // an input is its level, times its factor, times this
    int32_t start;               // of the sums, to undo the weights' bias
  };

  // In each lane, the sum of its set.
  static INLINE Floats set_sums(Floats x) {
    x += swap_neighbours(x);
    return x + swap_fours(x);
  }

  static INLINE void prepare(const float* from, Prepared& to) {
    constexpr int VECTORS = GROUP / LANES;
    Floats sizes[VECTORS], top = {}, poison = {};
    EACH(i, VECTORS) {
      const Floats x = load<Floats>(from + i * LANES);
      sizes[i] = max(set_sums(max(x, Floats{})), set_sums(max(-x, Floats{})));
      top = max(top, sizes[i]);
      poison += x * 0.0f;  // a NaN or infinity must reach the logits
    }
    const float largest = max_of(top), unit = largest > 1e-30f ? MOST_FACTOR / largest : 0;
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    Words sum = {};
    EACH(i, VECTORS) {
      const Ints factors = to_nearest(sizes[i] * unit + 0.501f);  // rounded up, and never 0
      const Floats scaled = load<Floats>(from + i * LANES) * (unit * LIMIT);
      const Ints levels = to_nearest(scaled / to_float(factors));
      store(to.levels + i * LANES, __builtin_convertvector(levels, Bytes));
      EACH(set, LANES / 4) to.factors[i * LANES / 4 + set] = factors[set / 2 * RUN + set % 2 * 2];
      sum += Words(levels) * Words(factors);
    }
    to.scale = largest / (LIMIT * MOST_FACTOR) + sum_of(poison);
    to.start = -128 * fold<LANES>(reinterpret_cast<const uint32_t*>(&sum), std::plus<>());
  }

  template <int R, int P, int V = P * PARTS>
  static INLINE void multiply(Reading<P>& reading, const Prepared* rows, Floats (&totals)[R][V]) {
    Ints sums[R][V];
    EACH(r, R) EACH(v, V) sums[r][v] = splat(rows[r].start);
    for (size_t run = 0; run < GROUP / RUN; run++) {
      const size_t input = run * RUN;
      Words weights[2][V];
      EACH(half, 2) {
        reading.prefetch_line();
        EACH(v, V) weights[half][v] = load<Words>(four(reading, v, input + 4 * half));
      }
      EACH(r, R) {
        Shorts sets[V] = {};
        EACH(half, 2) {
          const Ints x = splat(load<int32_t>(rows[r].levels + input + 4 * half));
          EACH(v, V) sets[v] += Shorts(multiply_bytes(weights[half][v], x));
        }
        const Ints factors = splat(load<int32_t>(rows[r].factors + 2 * run));
        EACH(v, V) WideDot::add(sums[r][v], Words(sets[v]), factors);
      }
    }
    reading.prefetch_scales();
    EACH(v, V) {
      const Floats scales = scales_of<BLOCK>(reading.group(v), v % PARTS);
      EACH(r, R) totals[r][v] = fma(to_float(sums[r][v]), scales * rows[r].scale, totals[r][v]);
    }
  }
};

}  // namespace ISA
