// Asks the processor which of the compiled instruction sets it has.
#include "isas.h"

#include <stdexcept>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define DECLARE_ISA(name)                                \
  namespace name {                                       \
  void add_op(Tape&, const std::string&, const Fields&); \
  uint32_t stream(const char*, size_t, int, int);        \
  const Isa isa = {#name, add_op, stream};               \
  }

DECLARE_ISA(portable)
#if defined(__x86_64__)
DECLARE_ISA(avx2)
DECLARE_ISA(avx512bw)
DECLARE_ISA(avx512)
#elif defined(__aarch64__)
DECLARE_ISA(neon)
#endif

const std::vector<Isa>& usable_isas() {
  static const std::vector<Isa> isas = [] {
    std::vector<Isa> found;
#if defined(__x86_64__)
    // VNNI comes with the BW part of AVX-512, BW with DQ and VL, and FMA with F16C.
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(avx512::isa);
    if (__builtin_cpu_supports("avx512bw")) found.push_back(avx512bw::isa);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(avx2::isa);
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(neon::isa);
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
    found.push_back(neon::isa);
#endif
    found.push_back(portable::isa);
    return found;
  }();
  return isas;
}

const Isa& find_isa(const std::string& name) {
  for (const Isa& isa : usable_isas())
    if (isa.name == name) return isa;
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}
