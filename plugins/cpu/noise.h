// Noise as a pure function of seed, choice, position, token and purpose (Philox4x32-10),
// and the distribution that it draws from.
#pragma once
#include <algorithm>

#include "records.h"
#include "scores.h"

namespace ISA {

// Each lane has a word in its low half. What its high half holds is never read.
typedef uint64_t Longs __attribute__((vector_size(sizeof(Words))));

INLINE uint64_t wide_product(uint64_t word, uint32_t by) { return (word & 0xFFFFFFFF) * by; }
INLINE Longs wide_product(Longs words, uint32_t by) {
#if defined(__AVX512F__)  // GCC would multiply the high halves too
  return Longs(_mm512_mul_epu32(__m512i(words), _mm512_set1_epi64(by)));
#elif defined(__AVX2__)
  return Longs(_mm256_mul_epu32(__m256i(words), _mm256_set1_epi64x(by)));
#elif defined(__ARM_NEON)
  return Longs(vmull_n_u32(vmovn_u64(uint64x2_t(words)), by));
#else
  EACH(lane, LANES / 2) words[lane] = wide_product(uint64_t(words[lane]), by);
  return words;
#endif
}

template <class Tokens>
INLINE Tokens philox(const Request& request, Purpose purpose, int position, Tokens tokens) {
  Tokens c0 = tokens, c1 = Tokens{} + uint32_t(position);
  Tokens c2 = Tokens{} + uint32_t(request.choice * PURPOSES + purpose);
  Tokens c3 = Tokens{} + uint32_t(purpose == TOKEN ? 0 : request.rounds);
  uint32_t k0 = request.seed_low, k1 = request.seed_high;
  EACH(round, 10) {
    const Tokens left = wide_product(c0, 0xD2511F53), right = wide_product(c2, 0xCD9E8D57);
    c0 = right >> 32 ^ c1 ^ k0, c1 = right;
    c2 = left >> 32 ^ c3 ^ k1, c3 = left;
    k0 += 0x9E3779B9, k1 += 0xBB67AE85;
  }
  return c0;
}

// Strictly inside (0, 1): 23 bits and a half are exact in fp32.
INLINE float uniform(const Request& request, Purpose purpose, int position, int token) {
  const uint32_t bits = philox<uint64_t>(request, purpose, position, token);
  return (float(bits >> 9) + 0.5f) * 0x1p-23f;
}

// The same for the tokens from `first` on.
INLINE Floats uniforms(const Request& request, Purpose purpose, int position, int first) {
  Longs evens;
  EACH(lane, LANES / 2) evens[lane] = 2 * lane;
  evens += first;
  const Longs low = philox(request, purpose, position, evens) & 0xFFFFFFFF;
  const Longs high = philox(request, purpose, position, evens + 1) << 32;
  return (to_float(Ints(Words(low | high) >> 9)) + 0.5f) * 0x1p-23f;
}

// No Gumbel noise made from such a uniform exceeds this.
constexpr float MOST_NOISE = 16.7f;

// The noise is below -log(1 - u), which is below u / (1 - u): most tokens need no logarithm.
INLINE Floats most_noise(Floats u) {
  const Floats bound = u / (1 - u) + 0.01f;
  return bound < MOST_NOISE ? bound : splat(MOST_NOISE);
}

// Calls `enter` for each token at or above `cut` whose score, less `shift`, could reach `best` with
// its noise. `enter` may raise `best`.
template <class Enter>
INLINE void each_contender(const float* score, int vocab, float cut, float shift,
                           const Request& request, Purpose purpose, int position,
                           const float& best, Enter enter) {
  constexpr int RUN = 256;  // tokens to a look at `best`, as a maximum across lanes is slow
  for (int first = 0; first < vocab; first += RUN) {
    const int size = std::min(RUN, vocab - first);
    const float top = largest(score + first, size);
    if (top < cut || !(top - shift + MOST_NOISE > best)) continue;
    float bounds[RUN];
    Floats highest = splat(-INFINITY);
    for (int i = 0; i < size; i += LANES) {
      const Floats weights = load_some(score + first + i, size - i, -INFINITY) - shift;
      const Floats own = weights + most_noise(uniforms(request, purpose, position, first + i));
      store(bounds + i, own);
      highest = max(highest, own);
    }
    if (max_of(highest) < best) continue;
    for (int i = 0; i < size; i++)
      if (!(bounds[i] < best)) enter(first + i);
  }
}

// A token's probability under the filtered distribution of its row.
INLINE float probability(float score, const Draw& draw) {
  return score >= draw.cut && score > -INFINITY ? std::exp(score - draw.log_total) : 0;
}

}  // namespace ISA
