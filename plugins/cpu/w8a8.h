// int8 weights times 8-bit activations, where one instruction adds four products to an int.
#pragma once
#include "panels.h"

namespace ISA {

struct W8A8 : BytePanels {
  static constexpr int ROWS = ByteDot::RUNNING / (MANY.streams * PARTS);
  static constexpr int RUN = 32, RUNS = GROUP / RUN;  // activations that share a scale
  struct Prepared {
    int8_t levels[GROUP];
    float scales[RUNS];
    int32_t starts[RUNS];  // of the sums, to undo the weights' bias
  };

  static INLINE void prepare(const float* x, Prepared& to) {
    EACH(run, RUNS) {
      to.scales[run] = quantize<RUN>(x + run * RUN, 127, to.levels + run * RUN);
      int32_t sum = 0;
      for (int i = 0; i < RUN; i++) sum += to.levels[run * RUN + i];
      to.starts[run] = -ByteDot::BIAS * sum;
    }
  }

  template <int R, int P, int V = P * PARTS>
  static INLINE void multiply(Reading<P>& reading, const Prepared* rows, Floats (&totals)[R][V]) {
    EACH(run, RUNS) {
      Ints sums[R][V];
      EACH(r, R) EACH(v, V) sums[r][v] = splat(rows[r].starts[run]);
      EACH(turn, RUN / 4) {
        const int input = run * RUN + 4 * turn;
        reading.prefetch_line();
        decltype(ByteDot::weights(nullptr)) weights[V];
        EACH(v, V) weights[v] = ByteDot::weights(four(reading, v, input));
        EACH(r, R) {
          const Ints x = splat(load<int32_t>(rows[r].levels + input));
          EACH(v, V) ByteDot::add(sums[r][v], weights[v], x);
        }
      }
      EACH(v, V) {
        const Floats scales = scales_of<BLOCK>(reading.group(v), v % PARTS);
        EACH(r, R)
          totals[r][v] = fma(to_float(sums[r][v]), scales * rows[r].scales[run], totals[r][v]);
      }
    }
    reading.prefetch_scales();
  }
};

}  // namespace ISA
