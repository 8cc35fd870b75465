// The emulated kernels run on any processor, so none is asked.
#include "isas.h"

namespace avx512 {
void add_op(Tape&, const std::string&, const Fields&);
}

const std::vector<Isa>& usable_isas() {
  static const std::vector<Isa> isas = {{"avx512", avx512::add_op, nullptr}};
  return isas;
}

const Isa& find_isa(const std::string&) { return usable_isas()[0]; }
