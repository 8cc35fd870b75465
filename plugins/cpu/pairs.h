// Dot products on x86 without VNNI, where an instruction adds no more than a pair of products.
// An instruction set includes this in its namespace, once it has defined:
//
//   widen_bytes       half a vector of signed bytes, as shorts
//   multiply_bytes    unsigned times signed bytes, each pair summed into a short, which saturates
//   multiply_shorts   signed shorts, each pair summed into an int
//   swap_neighbours   lane i takes lane i ^ 1; with swap_fours, lane i ^ 4
#define SUMS_PAIRS

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

struct WideDot {
  static constexpr int INPUTS = 2;
  using Sum = Ints;

  static INLINE void arrange(int16_t*, int) {}
  static INLINE Words weights(const char* at, int part) {
    return widen_bytes(at + 2 * LANES * part);
  }
  static INLINE Ints levels(const int16_t* at) { return splat(load<int32_t>(at)); }
  static INLINE void add(Sum& sum, Words w, Ints x) {
    sum += multiply_shorts(w, x);
    KEEP(sum);
  }
  static INLINE Ints total(Sum sum) { return sum; }
};

struct NarrowDot {
  // Exact: in a group a lane takes 16 products, and 16 * 15 * 127 is below 2^15.
  using Sum = Shorts;

  static INLINE void add(Sum& sum, Words nibbles, Ints x) {
    sum += Sum(multiply_bytes(nibbles, x));
    KEEP(sum);
  }
  static INLINE Ints total(Sum sum) { return multiply_shorts(Words(sum), splat(0x10001)); }
};
