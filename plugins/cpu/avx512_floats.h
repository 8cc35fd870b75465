// What both kinds of AVX-512 share. Each includes this in its namespace, after vectors.h.

// Pins a running sum to its register. Otherwise GCC moves the sums about between products.
#ifdef __AVX512F__
#define KEEP(sum) asm("" : "+v"(sum))
#else
#define KEEP(sum)  // the intrinsics are emulated
#endif

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Ints to_nearest(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }
INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_halves(Half* to, Floats x) {
  for (int i = 0; i < LANES; i += 8) {
    const __m256 part = load<__m256>(reinterpret_cast<const float*>(&x) + i);
    store(to + i, _mm256_cvtps_ph(part, _MM_FROUND_TO_NEAREST_INT));
  }
}
