// The vector types. Each instruction set includes this in its namespace, once it has set LANES.

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
using Half = uint16_t;  // the bits of an fp16

constexpr int PANEL = 16, PARTS = PANEL / LANES;  // a panel's outputs, and the vectors they fill

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(int32_t x) { return x - Ints{}; }

// Hands `x` to a running sum: whole, unless the instruction set overloads this.
template <class Vector, class Add>
INLINE void add_in_order(Vector x, Add add) {
  add(x);
}
