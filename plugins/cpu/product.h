// A matrix product: prepare the live rows, then stream the panels past them.
#pragma once
#include "formats.h"
#include "records.h"

namespace ISA {

constexpr size_t LEAST_TASK_BYTES = 128 << 10;  // a stream takes a while to reach its pace
constexpr int MOST_STREAMS = 2;
constexpr int SPAN_LEAD = 2 << 10;  // how much further than one span the prefetches run

// With many tiles memory is no longer the limit, and longer spans store their totals less often.
constexpr int span_bytes(int tiles) { return std::max(8, tiles) << 10; }

// The rows that are not padding, dealt evenly into tiles. It opens a thread's own scratch.
struct alignas(LINE) Live {
  int count, tiles;

  int* rows() { return reinterpret_cast<int*>(this + 1); }
  int first(int tile) const { return tile * count / tiles; }
};

template <class Format>
struct Product {
  using Prepared = typename Format::Prepared;  // a tile's are [groups][its rows]

  const float *x, *bias, *norm = nullptr;
  const char* weight;
  float* out;
  int count, inputs, groups, outputs;
  int fan = 1;          // rows of `out` that read one row of `x`
  bool shares = false;  // whether the prepared rows are in the shared scratch
  Epilogue epilogue;
  float limit, eps = 0, scale = 1;
  size_t panel_bytes;

  explicit Product(const Fields& f)
      : x(f.data<float>("x")), bias(f.data<float>("bias")), weight(f.data<char>("weight")),
        out(f.data<float>("out")), count(f.integer("count")), inputs(f.size("weight", 1)),
        groups(ceil_div(inputs, Format::GROUP)), outputs(f.size("out", 1)),
        epilogue(Epilogue(f.integer("epilogue"))), limit(f.real("limit")),
        panel_bytes(size_t(groups) * Format::BLOCK) {}

  bool gated() const { return epilogue == SWIGLU || epilogue == GEGLU || epilogue == CLAMPED; }
  // A gated panel holds eight gates and their eight partners.
  int panel_outputs() const { return gated() ? PANEL / 2 : PANEL; }
  int panels() const { return ceil_div(outputs, panel_outputs()); }

  // A thread's own scratch holds the live rows, their totals with one more for finish_gated to read
  // into, one row of floats, and perhaps the prepared rows.
  size_t totals_at() const { return sizeof(Live) + ceil_div(count * sizeof(int), LINE) * LINE; }
  size_t floats_at() const { return totals_at() + (count * MOST_STREAMS + 1) * sizeof(float[PANEL]); }
  size_t prepared_at() const { return floats_at() + groups * Format::GROUP * sizeof(float); }
  size_t prepared_bytes() const { return size_t(count) * groups * sizeof(Prepared); }
  Live& live(Scratch scratch) const { return *reinterpret_cast<Live*>(scratch.own); }
  Prepared* prepared(Scratch scratch) const {
    return reinterpret_cast<Prepared*>(shares ? scratch.shared : scratch.own + prepared_at());
  }

  template <class Test>
  void find_live(int rows, Test is_live, Scratch scratch) const {
    Live& found = live(scratch) = {0, 0};
    for (int row = 0; row < rows; row++)
      if (is_live(row)) found.rows()[found.count++] = row;
    found.tiles = ceil_div(found.count, Format::ROWS);
  }

  void prepare_tile(int tile, Scratch scratch) const {
    Live& found = live(scratch);
    if (tile >= found.tiles) return;
    const int first = found.first(tile), size = found.first(tile + 1) - first;
    Prepared* to = prepared(scratch) + size_t(first) * groups;
    for (int r = 0; r < size; r++) {
      const float* row = normed(found.rows()[first + r], scratch);
      for (int group = 0; group < groups; group++)
        Format::prepare(row + group * Format::GROUP, to[group * size + r]);
    }
  }

  // A row's input after the norm, padded with zeros to whole groups.
  const float* normed(int row, Scratch scratch) const {
    const float* from = x + size_t(row / fan) * inputs;
    if (!norm && inputs % Format::GROUP == 0) return from;
    float* __restrict padded = reinterpret_cast<float*>(scratch.own + floats_at());
    if (norm) {
      const float inverse = inverse_rms(from, inputs, eps);
      for (int i = 0; i < inputs; i++) padded[i] = from[i] * inverse * norm[i];
    } else {
      std::copy_n(from, inputs, padded);
    }
    std::fill(padded + inputs, padded + groups * Format::GROUP, 0.0f);
    return padded;
  }

  void multiply(int begin, int end, Scratch scratch) const {
    const int lives = live(scratch).count;
    if (lives > FEW_ROWS)
      multiply_panels<Format::ROWS, MANY.streams>(begin, end, MANY.ahead, scratch);
    else if (lives)
      multiply_panels<FEW_ROWS, Format::FEW_STREAMS>(begin, end, FEW.ahead, scratch);
  }

  // Cuts the panels into P runs and reads those side by side. A run that ends early repeats the
  // last panel, to no effect.
  template <int R, int P>
  void multiply_panels(int begin, int end, size_t ahead, Scratch scratch) const {
    static_assert(P <= MOST_STREAMS);
    Live& found = live(scratch);
    float* totals = reinterpret_cast<float*>(scratch.own + totals_at());  // [rows][P][PANEL]
    const int run = ceil_div(end - begin, P);
    for (int panel = begin; panel < begin + run; panel++) {
      Reading<P> reading = {{}, 0, ahead, ceil_div(LINE / 2, found.tiles) * 2};
      EACH(p, P) reading.panels[p] = weight + std::min(panel + p * run, end - 1) * panel_bytes;
      for (int r = 0; r < found.count; r++) {
        const float* row = out + size_t(found.rows()[r]) * outputs;
        EACH(p, P) prefetch(row + (panel + p * run) * panel_outputs());
      }
      std::fill_n(totals, (found.count * P + 1) * PANEL, 0.0f);
      multiply_spans<R>(reading, found, prepared(scratch), totals);
      for (int r = 0; r < found.count; r++)
        for (int p = 0; p < P && panel + p * run < end; p++)
          finish(found.rows()[r], panel + p * run, totals + (r * P + p) * PANEL);
    }
  }

  // All tiles take a span of groups before any takes the next, so that only the first has to bring
  // it into the nearest cache. Each fetches a share of the next span, so memory is never idle.
  template <int R, int P>
  INLINE void multiply_spans(Reading<P> reading, const Live& found, const Prepared* rows,
                             float* totals) const {
    const int tiles = found.tiles;
    const int span = tiles == 1 ? groups : ceil_div(span_bytes(tiles), Format::BLOCK);
    for (int group = 0; group < groups; group += span) {
      const int taken = std::min(span, groups - group);
      reading.at = size_t(group) * Format::BLOCK;
      const size_t next = reading.at + std::min(span, groups) * Format::BLOCK + SPAN_LEAD;
      for (int tile = 0; tile < tiles; tile++) {
        if (tiles > 1) reading.ahead = next + size_t(tile) * taken * Format::BLOCK / tiles;
        const int first = found.first(tile), size = found.first(tile + 1) - first;
        const Prepared* from = rows + size_t(first) * groups + group * size;
        multiply_tile<R>(size, reading, from, taken, totals + first * P * PANEL);
      }
    }
  }

  template <int R, int P>
  static INLINE void multiply_tile(int size, const Reading<P>& reading, const Prepared* from,
                                   int groups, float* to) {
    if constexpr (R > 1)
      if (size < R) return multiply_tile<R - 1>(size, reading, from, groups, to);
    multiply_rows<R>(reading, from, groups, to);
  }

  // Adds to the totals at `to`. Not inlined, so that it has the registers to itself.
  template <int R, int P, int V = P * PARTS>
  __attribute__((noinline)) static void multiply_rows(const Reading<P>& start, const Prepared* from,
                                                      int groups, float* to) {
    Reading<P> reading = start;
    Floats totals[R][V];
    EACH(r, R) EACH(v, V) totals[r][v] = load<Floats>(to + (r * V + v) * LANES);
    for (int group = 0; group < groups; group++, from += R, reading.at += Format::BLOCK)
      Format::template multiply<R, P>(reading, from, totals);
    EACH(r, R) EACH(v, V) store(to + (r * V + v) * LANES, totals[r][v]);
  }

  void finish(int row, int panel, const float* totals) const {
    float* to = out + size_t(row) * outputs;
    if (gated()) return finish_gated(to, panel * PANEL / 2, totals);
    for (int at = panel * PANEL, i = 0; i < PANEL && at < outputs; i += LANES, at += LANES) {
      const int left = outputs - at;
      Floats product = load<Floats>(totals + i);
      if (bias) product += load_some(bias + at, left, 0);
      product *= scale;
      if (epilogue == ADD_SILU) product = swish(product, product);
      if (epilogue == SOFTCAP) product = limit - 2 * limit / (exp(product * (2 / limit)) + 1.0f);
      if (epilogue == ADD || epilogue == ADD_SILU) product += load_some(to + at, left, 0);
      store_some(to + at, left, product);
    }
  }

  void finish_gated(float* to, int at, const float* totals) const {
    constexpr int GATES = PANEL / 2, STEP = std::min(GATES, LANES);
    for (int i = 0; i < GATES && at < outputs; i += STEP, at += STEP) {
      const int left = std::min(STEP, outputs - at);
      // Lanes past STEP are never stored, and loading a part of a vector would stall.
      Floats gate = load<Floats>(totals + i), up = load<Floats>(totals + GATES + i);
      if (bias) {
        gate += load_some(bias + at, left, 0);
        up += load_some(bias + outputs + at, left, 0);
      }
      const Floats result = activate(gate, up);
      left == STEP ? store_some(to + at, STEP, result) : store_some(to + at, left, result);
    }
  }

  INLINE Floats activate(Floats gate, Floats up) const {
    if (epilogue == SWIGLU) return swish(gate, gate) * up;
    if (epilogue == GEGLU) return gelu(gate) * up;
    gate = gate > limit ? splat(limit) : gate;
    up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
    return swish(gate, 1.702f * gate) * (up + 1.0f);
  }
};

}  // namespace ISA
