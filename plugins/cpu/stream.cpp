// A plain streaming read, to measure the memory bandwidth that decoding is held against.
#include "simd.h"

namespace ISA {

uint32_t stream(const char* from, size_t bytes) {
  I8 folded[2] = {};
  for (size_t at = 0; at + 64 <= bytes; at += 64) {
    __builtin_prefetch(from + at + 2048, 0, 2);
    folded[0] ^= load<I8>(from + at);
    folded[1] ^= load<I8>(from + at + 32);
  }
  uint32_t check = 0;
  for (int i = 0; i < 8; i++) check ^= folded[0][i] ^ folded[1][i];
  return check;
}

}  // namespace ISA
