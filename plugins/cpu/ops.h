// Each op appends its steps to a tape. Their files are compiled once for each instruction set,
// into the namespace that the build names ISA.
#pragma once
#include "records.h"
#include "tape.h"

namespace ISA {

void begin(Tape&, const Fields&);
void anchor(Tape&, const Fields&);
void halt(Tape&, const Fields&);
void leaves(Tape&, const Fields&);
void follow(Tape&, const Fields&);
void norm(Tape&, const Fields&);
void embed(Tape&, const Fields&);
void gather(Tape&, const Fields&);
void linear(Tape&, const Fields&);
void route(Tape&, const Fields&);
void experts(Tape&, const Fields&);
void add(Tape&, const Fields&);
void gate(Tape&, const Fields&);
void convolve(Tape&, const Fields&);
void recur(Tape&, const Fields&);
void advance(Tape&, const Fields&);
void rope(Tape&, const Fields&);
void attention(Tape&, const Fields&);
void sample(Tape&, const Fields&);
void verify(Tape&, const Fields&);
void report(Tape&, const Fields&);
void commit(Tape&, const Fields&);

}  // namespace ISA
