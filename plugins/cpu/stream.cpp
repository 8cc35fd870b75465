// A plain streaming read, to measure the memory bandwidth that decoding is held against.
#include "simd.h"

namespace ISA {

// Reads `streams` equal parts side by side, prefetching `ahead` bytes on if that is not zero.
// Which is fastest depends on the processor.
uint32_t stream(const char* from, size_t bytes, int streams, int ahead) {
  const size_t part = bytes / 64 / streams * 64;
  Words folded = {};
  for (size_t at = 0; at < part; at += 64)
    for (const char* line = from + at; line < from + part * streams; line += part) {
      if (ahead) prefetch(line + ahead);
      EACH(v, PARTS) folded ^= load<Words>(line + v * sizeof(Words));
    }
  uint32_t check = 0;
  for (size_t at = part * streams; at + 4 <= bytes; at += 4) check ^= load<uint32_t>(from + at);
  for (int i = 0; i < LANES; i++) check ^= folded[i];
  return check;
}

}  // namespace ISA
