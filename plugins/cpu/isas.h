// The instruction sets that the kernels were compiled for, and which of them can run here.
#pragma once
#include "tape.h"

struct Isa {
  std::string name;
  void (*add_op)(Tape&, const std::string& name, const Fields&);
  uint32_t (*stream)(const char* from, size_t bytes, int streams, int ahead);
};

const std::vector<Isa>& usable_isas();  // fastest first
const Isa& find_isa(const std::string& name);
