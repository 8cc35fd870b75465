// Finds an op by its name.
#include "ops.h"

namespace ISA {

void add_op(Tape& tape, const std::string& name, const Fields& fields) {
  static const std::map<std::string, void (*)(Tape&, const Fields&)> ops = {
      {"begin", begin},   {"embed", embed},         {"gather", gather}, {"linear", linear},
      {"rope", rope},     {"attention", attention}, {"sample", sample}, {"verify", verify},
      {"report", report}, {"commit", commit},       {"anchor", anchor}, {"follow", follow},
      {"norm", norm},     {"leaves", leaves},       {"route", route},   {"experts", experts},
      {"add", add},       {"gate", gate},           {"recur", recur},   {"advance", advance},
      {"convolve", convolve}, {"halt", halt},
  };
  ops.at(name)(tape, fields);
}

}  // namespace ISA
