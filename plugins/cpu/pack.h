// Reorders a stored matrix into the panels that formats.h describes, the same on every processor.
#pragma once
#include <cstddef>
#include <cstdint>
#include <string>

struct StoredMatrix {
  const uint8_t *values, *scales;  // [rows][row_bytes], and fp16 [rows][groups] or null
  size_t rows, row_bytes;
  size_t experts;  // each begins a panel
  bool gated;      // a panel takes eight rows from each half of an expert
};

size_t packed_bytes(const std::string& format, const StoredMatrix& matrix);
// `to` must hold zeros, which stay as the padding.
void pack(const std::string& format, const StoredMatrix& matrix, uint8_t* to);
