// One matrix times every live row, with its panels shared among the threads.
#include "ops.h"
#include "product.h"

namespace ISA {
namespace {

// Up to this many rows, each thread prepares them all, which costs less than a barrier.
constexpr int OWN_ROWS = 8;

// Where each task's panels begin, and the last one's end. Every thread gets one long stream, and
// then ever shorter ones, so that all finish together.
std::vector<int> share_panels(int panels, size_t panel_bytes, int threads) {
  const int least = std::max(1, int(LEAST_TASK_BYTES / panel_bytes));
  std::vector<int> starts = {0};
  while (starts.back() < panels) {
    const int even = ceil_div(panels - starts.back(), threads);
    const int share = even < 2 * least ? even : even * 3 / 4;
    const int size = ceil_div(share, MOST_STREAMS) * MOST_STREAMS;
    for (int thread = 0; thread < threads && starts.back() < panels; thread++)
      starts.push_back(std::min(panels, starts.back() + size));
  }
  return starts;
}

template <class Format>
void add_linear(Tape& tape, const Fields& f) {
  Product<Format> op(f);
  op.norm = f.data<float>("norm"), op.eps = f.real("eps"), op.scale = f.real("scale");
  op.shares = op.count > OWN_ROWS;
  const std::vector<int> starts = share_panels(op.panels(), op.panel_bytes, tape.threads);
  const int tasks = int(starts.size()) - 1;
  const auto multiply = [op, starts](int task, Scratch scratch) {
    op.multiply(starts[task], starts[task + 1], scratch);
  };
  const auto find_live = [op, rows = f.data<Row>("rows")](Scratch scratch) {
    op.find_live(op.count, [=](int row) { return rows[row].slot >= 0; }, scratch);
  };
  if (op.shares) {
    tape.need_own(op.prepared_at());
    tape.need_shared(op.prepared_bytes());
    const auto prepare = [op](int tile, Scratch scratch) { op.prepare_tile(tile, scratch); };
    tape.add_step(ceil_div(op.count, Format::ROWS), prepare, find_live);
    tape.add_step(tasks, multiply, find_live);
  } else {
    tape.need_own(op.prepared_at() + op.prepared_bytes());
    tape.add_step(tasks, multiply, [op, find_live](Scratch scratch) {
      find_live(scratch);
      for (int tile = 0; tile < op.live(scratch).tiles; tile++) op.prepare_tile(tile, scratch);
    });
  }
}

}  // namespace

void linear(Tape& tape, const Fields& fields) {
  with_format(fields.tensor("weight").format,
              [&](auto format) { add_linear<decltype(format)>(tape, fields); });
}

}  // namespace ISA
