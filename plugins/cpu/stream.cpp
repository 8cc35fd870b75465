// A plain streaming read, to measure the memory bandwidth that decoding is held against.
#include "simd.h"

namespace ISA {

// Reads `streams` equal parts side by side. How many is fastest depends on the processor.
uint32_t stream(const char* from, size_t bytes, int streams) {
  const size_t part = bytes / 64 / streams * 64;
  I8 folded = {};
  for (size_t at = 0; at < part; at += 64)
    for (const char* line = from + at; line < from + part * streams; line += part)
      folded ^= load<I8>(line) ^ load<I8>(line + 32);
  for (size_t at = part * streams; at + 32 <= bytes; at += 32) folded ^= load<I8>(from + at);
  uint32_t check = 0;
  for (int i = 0; i < 8; i++) check ^= folded[i];
  return check;
}

}  // namespace ISA
