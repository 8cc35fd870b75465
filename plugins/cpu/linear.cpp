// A matrix product in two steps: prepare the live rows, then stream the panels past them.
#include "formats.h"
#include "ops.h"

namespace ISA {
namespace {

constexpr int PREFETCH_BYTES = 2048;
constexpr int TASK_BYTES = 1 << 20;    // at most; long enough for the prefetch to reach its stride
constexpr int TASKS_PER_THREAD = 4;    // at least; so that a slowed thread takes fewer

template <class Format>
struct Linear {
  const Row* rows;
  const float *x, *bias, *gain;
  const char* weight;
  float* out;
  int count, every, inputs, groups, outputs, panels, panels_per_task;
  Ending ending;
  float eps;
  size_t stride;  // between prepared rows

  explicit Linear(const Fields& f, int threads)
      : rows(f.data<Row>("rows")), x(f.data<float>("x")), bias(f.data<float>("bias")),
        gain(f.data<float>("gain")), weight(f.data<char>("weight")), out(f.data<float>("out")),
        count(f.integer("count")), every(f.integer("every")), inputs(f.size("weight", 1)),
        groups(ceil_div(inputs, Format::GROUP)), outputs(f.size("out", 1)),
        ending(Ending(f.integer("ending"))), eps(f.real("eps")) {
    // A gated panel holds eight gates and their eight partners.
    panels = ceil_div(outputs, ending == SWIGLU ? PANEL / 2 : PANEL);
    const int most = int(TASK_BYTES / Format::panel_bytes(groups));
    const int wanted = std::max(1, std::min(most, ceil_div(panels, TASKS_PER_THREAD * threads)));
    panels_per_task = wanted + wanted % 2;  // whole pairs
    // An odd number of cache lines keeps the rows of a tile out of each other's sets.
    stride = ((Format::row_bytes(groups) + 63) / 64 | 1) * 64;
  }

  int source(int row) const { return (row + 1) * every - 1; }
  bool live(int row) const { return rows[source(row)].slot >= 0; }

  // Live rows are prepared side by side, so padding costs nothing.
  void prepare(int row, Scratch scratch) const {
    if (!live(row)) return;
    int rank = 0;
    for (int earlier = 0; earlier < row; earlier++) rank += live(earlier);
    const float* from = x + size_t(source(row)) * inputs;
    float* padded = reinterpret_cast<float*>(scratch.own);
    if (gain) {
      const float scale = inverse_rms(from, inputs, eps);
      for (int i = 0; i < inputs; i++) padded[i] = from[i] * scale * gain[i];
    } else {
      std::copy_n(from, inputs, padded);
    }
    std::fill(padded + inputs, padded + groups * Format::GROUP, 0.0f);
    Format::prepare(padded, groups, scratch.shared + rank * stride);
  }

  void multiply(int task, Scratch scratch) const {
    int* live_rows = reinterpret_cast<int*>(scratch.own);
    int lives = 0;
    for (int row = 0; row < count; row++)
      if (live(row)) live_rows[lives++] = row;
    int panel = task * panels_per_task;
    const int end = std::min(panels, panel + panels_per_task);
    if constexpr (Format::PAIRED_ROWS > 0) {
      const int pairs = lives && lives <= Format::PAIRED_ROWS ? (end - panel) / 2 : 0;
      for (int i = 0; i < pairs; i++) multiply_pair(panel + i, pairs, live_rows, lives, scratch.shared);
      panel += 2 * pairs;
    }
    for (; panel < end; panel++) multiply_panel(panel, live_rows, lives, scratch.shared);
  }

  void multiply_pair(int panel, int apart, const int* live_rows, int lives, const char* from) const {
    const size_t bytes = Format::panel_bytes(groups);
    F8 sums[2 * Format::PAIRED_ROWS][2];
    multiply_tile<Format::PAIRED_ROWS, 2>(lives, weight + panel * bytes, from, {nullptr, 0, apart * bytes}, sums);
    for (int i = 0; i < 2 * lives; i++) finish(live_rows[i % lives], panel + i / lives * apart, sums[i]);
  }

  void multiply_panel(int panel, const int* live_rows, int lives, const char* from) const {
    const int tiles = ceil_div(lives, Format::MOST_ROWS);
    const size_t bytes = Format::panel_bytes(groups);
    const char* weights = weight + panel * bytes;
    for (int tile = 0, done = 0; tile < tiles; tile++) {
      // Several tiles each fetch a share of the next panel, so that memory is never idle.
      const char* ahead = weights + (tiles == 1 ? PREFETCH_BYTES : bytes + tile * bytes / tiles);
      const int size = ceil_div(lives - done, tiles - tile);
      F8 sums[Format::MOST_ROWS][2];
      multiply_tile<Format::MOST_ROWS, 1>(size, weights, from + done * stride, {ahead, ceil_div(64, tiles), 0}, sums);
      for (int r = 0; r < size; r++) finish(live_rows[done + r], panel, sums[r]);
      done += size;
    }
  }

  template <int R, int P>
  void multiply_tile(int size, const char* panel, const char* from, Reading reading, F8 (*sums)[2]) const {
    if constexpr (R > 1)
      if (size < R) return multiply_tile<R - 1, P>(size, panel, from, reading, sums);
    Format::template multiply<R, P>(panel, groups, from, stride, reading, sums);
  }

  void finish(int row, int panel, const F8 (&sums)[2]) const {
    float* to = out + size_t(row) * outputs;
    if (ending == SWIGLU) {
      const int at = panel * 8, left = outputs - at;
      const F8 gate = bias ? sums[0] + load_some(bias + at, left, 0) : sums[0];
      const F8 up = bias ? sums[1] + load_some(bias + outputs + at, left, 0) : sums[1];
      return store_some(to + at, left, gate / (1.0f + exp(-gate)) * up);
    }
    for (int half = 0, at = panel * PANEL; half < 2 && at < outputs; half++, at += 8) {
      const int left = outputs - at;
      const F8 product = bias ? sums[half] + load_some(bias + at, left, 0) : sums[half];
      store_some(to + at, left, ending == ADD ? load_some(to + at, left, 0) + product : product);
    }
  }
};

}  // namespace

void linear(Tape& tape, const Fields& fields) {
  with_format(fields.tensor("weight").format, [&](auto format) {
    using Format = decltype(format);
    const Linear<Format> op(fields, tape.threads);
    tape.need_shared(op.count * op.stride);
    tape.need_own(sizeof(float) * std::max(op.groups * Format::GROUP, op.count));
    tape.add_step(op.count, [op](int row, Scratch scratch) { op.prepare(row, scratch); });
    tape.add_step(ceil_div(op.panels, op.panels_per_task),
                  [op](int task, Scratch scratch) { op.multiply(task, scratch); });
  });
}

}  // namespace ISA
