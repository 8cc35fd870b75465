// The Python module: tapes, and the threads that replay them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "isas.h"
#include "pack.h"
#include "records.h"
#include "workers.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace {

std::vector<std::string> isa_names() {
  std::vector<std::string> names;
  for (const Isa& isa : usable_isas()) names.push_back(isa.name);
  return names;
}

void add_op(Tape& tape, const std::string& op, decltype(Fields::values) values) {
  find_isa(tape.isa).add_op(tape, op, Fields{std::move(values)});
}

// Reads `memory` once on all threads. Returns the XOR of its words, so that no read is skipped.
uint32_t stream(Workers& workers, nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig> memory,
                int streams, int ahead) {
  constexpr size_t TASK = 4 << 20;
  const char* from = reinterpret_cast<const char*>(memory.data());
  const size_t bytes = memory.size();
  std::atomic<uint32_t> check{0};
  const auto read = usable_isas()[0].stream;
  Tape tape{};
  tape.add_step(int((bytes + TASK - 1) / TASK), [&](int task, Scratch) {
    check ^= read(from + task * TASK, std::min(TASK, bytes - task * TASK), streams, ahead);
  });
  nb::gil_scoped_release release;
  workers.replay(tape);
  return check;
}

using Rows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig>;

size_t packed_size(const std::string& format, size_t rows, size_t row_bytes, size_t experts,
                   bool gated) {
  return packed_bytes(format, {nullptr, nullptr, rows, row_bytes, experts, gated});
}

void pack_rows(const std::string& format, Rows values, Rows scales, size_t experts, bool gated,
               nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig> to) {
  nb::gil_scoped_release release;
  pack(format, {values.data(), scales.data(), values.shape(0), values.shape(1), experts, gated},
       to.data());
}

// Each record's size and field offsets in words, for the test that holds them equal to Python's.
auto record_layouts() {
  std::map<std::string, std::pair<size_t, std::map<std::string, size_t>>> layouts;
#define AT(field) {#field, offsetof(Record, field) / 4}
#define LAYOUT(name, Type, ...)                          \
  {                                                      \
    using Record = Type;                                 \
    layouts[name] = {sizeof(Record) / 4, {__VA_ARGS__}}; \
  }
  LAYOUT("request", Request, AT(length), AT(draft_length), AT(previous), AT(last), AT(status),
         AT(rounds), AT(generation), AT(limit), AT(min_length), AT(seed_low), AT(seed_high),
         AT(choice), AT(rejection), AT(temperature), AT(top_k), AT(top_p), AT(min_p),
         AT(repetition), AT(frequency), AT(presence), AT(penalised), AT(biased), AT(logprobs),
         AT(stop_count), AT(stops))
  LAYOUT("plan", Plan, AT(slot), AT(depth), AT(hosted), AT(mask), AT(drafts))
  LAYOUT("piece", Piece, AT(task), AT(start), AT(count), AT(tokens))
  LAYOUT("lane", Lane, AT(slot), AT(task), AT(row), AT(depth), AT(sample), AT(mask), AT(scored),
         AT(steps), AT(draft_entry), AT(rejection), AT(leaves))
  LAYOUT("row", Row, AT(slot), AT(lane), AT(position), AT(token), AT(cached), AT(entry), AT(parent),
         AT(row))
  LAYOUT("draw", Draw, AT(token), AT(broken), AT(cut), AT(log_total), AT(raw_log_total))
  LAYOUT("move", Move, AT(slot), AT(position))
  LAYOUT("result", Result, AT(slot), AT(generation), AT(status), AT(depth), AT(accepted),
         AT(emitted), AT(length), AT(target_length), AT(draft_length), AT(sample),
         AT(checksum), AT(broken_drafts), AT(leaves), AT(leaf), AT(tokens))
  LAYOUT("logprob", Logprob, AT(logprob), AT(top_tokens), AT(top_logprobs))
  return layouts;
}

}  // namespace

NB_MODULE(_native, module) {
  nb::class_<Tensor>(module, "Tensor")
      .def(nb::init<uintptr_t, std::vector<int64_t>, std::string>(), "address"_a, "shape"_a,
           "format"_a = "");
  nb::class_<Tape>(module, "Tape")
      .def("__init__",
           [](Tape* tape, std::string isa, int threads) { new (tape) Tape{isa, threads, {}}; })
      .def("add", add_op);
  nb::class_<Workers>(module, "Workers")
      .def(nb::init<int>())
      .def("replay", &Workers::replay, nb::call_guard<nb::gil_scoped_release>())
      .def("stream", stream);
  module.def("isas", isa_names);
  module.def("packed_bytes", packed_size);
  module.def("pack", pack_rows);
  module.def("record_layouts", record_layouts);
}
