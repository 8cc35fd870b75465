// The native module without Python: takes native.py's calls on standard input, and works on the
// memory in the file that it is given.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>

#include "isas.h"
#include "workers.h"

template <class T>
T next() {
  T value{};
  std::cin >> value;
  return value;
}

Fields read_fields(uintptr_t memory) {
  Fields fields;
  for (int left = next<int>(); left; left--) {
    auto& value = fields.values[next<std::string>()];
    const auto kind = next<std::string>();
    if (kind == "number") value = next<double>();
    if (kind != "tensor") continue;
    Tensor tensor = {memory + next<size_t>(), std::vector<int64_t>(next<size_t>()), {}};
    for (int64_t& size : tensor.shape) size = next<int64_t>();
    tensor.format = next<std::string>();
    value = tensor;
  }
  return fields;
}

int main(int, char** arguments) {
  const int file = open(arguments[1], O_RDWR);
  const size_t size = lseek(file, 0, SEEK_END);
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) return 1;
  for (const Isa& isa : usable_isas()) std::cout << isa.name << ' ';
  std::cout << std::endl;

  std::map<int, Tape> tapes;
  std::map<int, Workers> workers;
  for (std::string call; std::cin >> call;) {
    Tape& tape = tapes[next<int>()];
    if (call == "tape") {
      std::cin >> tape.isa >> tape.threads;
    } else if (call == "add") {
      const auto op = next<std::string>();
      find_isa(tape.isa).add_op(tape, op, read_fields(uintptr_t(memory)));
    } else {
      const int threads = next<int>();
      workers.try_emplace(threads, threads).first->second.replay(tape);
      std::cout << "done" << std::endl;
    }
  }
}
