// Packing runs at every start, so that a bundle need hold its weights only once.
#include "pack.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace {

constexpr size_t PANEL = 16, SCALE = 2, LINE = 64;

// Copies a part of one row into its lane: a Unit, and then a gap for the other lanes'.
template <class Unit, Unit convert(Unit)>
void deal(const uint8_t* from, size_t bytes, size_t lane, uint8_t* to) {
  to += lane * sizeof(Unit);
  for (; bytes >= sizeof(Unit); bytes -= sizeof(Unit)) {
    Unit unit;
    std::memcpy(&unit, from, sizeof unit);
    unit = convert(unit);
    std::memcpy(to, &unit, sizeof unit);
    from += sizeof unit, to += PANEL * sizeof unit;
  }
  if (bytes) std::memcpy(to, from, bytes);  // half a word of bf16
}

template <class Unit>
Unit same(Unit unit) {
  return unit;
}
uint32_t plus_128(uint32_t bytes) { return bytes ^ 0x80808080; }
// From nibbles in order, to the first four in the low bits and the next four in the high bits.
uint32_t interleave(uint32_t nibbles) {
  const auto spread = [](uint32_t four) {
    four = (four | four << 8) & 0x00ff00ff;
    return (four | four << 4) & 0x0f0f0f0f;
  };
  return spread(nibbles & 0xffff) | spread(nibbles >> 16) << 4;
}

struct Layout {
  size_t group, scale;  // a row's bytes in a group: of values, and of the scale
  void (*deal)(const uint8_t*, size_t, size_t, uint8_t*);

  size_t panel_bytes(size_t row_bytes) const {
    return (row_bytes + group - 1) / group * (group + scale) * PANEL;
  }
};

Layout layout_of(const std::string& format) {
  if (format == "bf16") return {4, 0, deal<uint32_t, same>};
  if (format == "fp16") return {4, 0, deal<uint16_t, same>};
  if (format == "fp32") return {8, 0, deal<uint32_t, same>};
  if (format == "int8") return {64, SCALE, deal<uint16_t, same>};
  if (format == "w8a8") return {64, SCALE, deal<uint32_t, plus_128>};
  if (format == "int4") return {16, SCALE, deal<uint32_t, interleave>};
  throw std::invalid_argument("no kernel for the weight format " + format);
}

// Which rows each panel takes.
struct Shares {
  size_t halves, size, half_rows, expert_panels;

  explicit Shares(const StoredMatrix& matrix)
      : halves(matrix.gated ? 2 : 1), size(PANEL / halves),
        half_rows(matrix.rows / matrix.experts / halves),
        expert_panels((half_rows + size - 1) / size) {}

  // -1 for padding.
  ptrdiff_t row(size_t panel, size_t lane) const {
    const size_t half = panel / expert_panels * halves + lane / size;
    const size_t within = panel % expert_panels * size + lane % size;
    return within < half_rows ? ptrdiff_t(half * half_rows + within) : -1;
  }
};

void pack_panel(Layout layout, const StoredMatrix& matrix, const ptrdiff_t* rows, uint8_t* to) {
  const size_t step = layout.scale ? layout.group : LINE;
  const size_t steps = (matrix.row_bytes + step - 1) / step;
  for (size_t index = 0; index < steps; index++, to += (step + layout.scale) * PANEL) {
    const size_t at = index * step, bytes = std::min(step, matrix.row_bytes - at);
    for (size_t lane = 0; lane < PANEL; lane++) {
      if (rows[lane] < 0) continue;
      layout.deal(matrix.values + rows[lane] * matrix.row_bytes + at, bytes, lane, to);
      if (!layout.scale) continue;
      const uint8_t* scale = matrix.scales + (rows[lane] * steps + index) * SCALE;
      std::memcpy(to + step * PANEL + lane * SCALE, scale, SCALE);
    }
  }
}

}  // namespace

size_t packed_bytes(const std::string& format, const StoredMatrix& matrix) {
  const size_t panels = matrix.experts * Shares(matrix).expert_panels;
  return panels * layout_of(format).panel_bytes(matrix.row_bytes);
}

void pack(const std::string& format, const StoredMatrix& matrix, uint8_t* to) {
  const Layout layout = layout_of(format);
  const Shares shares(matrix);
  for (size_t panel = 0; panel < matrix.experts * shares.expert_panels; panel++) {
    ptrdiff_t rows[PANEL];
    for (size_t lane = 0; lane < PANEL; lane++) rows[lane] = shares.row(panel, lane);
    pack_panel(layout, matrix, rows, to + panel * layout.panel_bytes(matrix.row_bytes));
  }
}
