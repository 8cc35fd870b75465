// Lays out a round: who takes part, how deep, and in which rows.
#include "ops.h"

namespace ISA {
namespace {

struct Begin {
  int batch, k;
  const Plan* plans;
  const Request* requests;
  Lane* lanes;
  Row *rows, *draft_rows;

  void run(int lane) const {
    const Plan& plan = plans[lane];
    const int branch = lane * (k + 1);
    lanes[lane] = {-1, 0, 0, 0, 0};
    std::fill_n(rows + branch, k + 1, NO_ROW);
    if (draft_rows) std::fill_n(draft_rows + 2 * lane, 2, NO_ROW);
    if (plan.slot < 0 || requests[plan.slot].status != RUNNING) return;

    const Request& request = requests[plan.slot];
    const int slot = plan.slot, length = request.length, cached = request.draft_length;
    const bool drafting = draft_rows && !plan.hosted && cached >= length - 2;
    const int deepest = std::min({plan.depth, k, request.limit - length});
    const int depth = plan.hosted || drafting ? deepest : 0;
    const bool rejection = drafting && request.rejection && request.temperature > 0;
    lanes[lane] = {slot, depth, drafting ? std::max(depth, 1) : 0, rejection, plan.masked};

    for (int place = 0; place <= depth; place++) {
      const int token = place == 0 ? request.last : plan.hosted ? plan.drafts[place - 1] : 0;
      rows[branch + place] = {slot, length - 1 + place, token, length - 1, branch};
    }
    if (!drafting) return;
    if (cached == length - 2)
      draft_rows[2 * lane] = {slot, cached, request.previous, cached, branch};
    draft_rows[2 * lane + 1] = {slot, length - 1, request.last, cached, branch};
  }
};

}  // namespace

void begin(Tape& tape, const Fields& f) {
  const Begin op = {f.integer("batch"),          f.integer("k"),        f.data<Plan>("plan"),
                    f.data<Request>("requests"), f.data<Lane>("lanes"), f.data<Row>("rows"),
                    f.data<Row>("draft_rows")};
  tape.add_step(1, [op](int, Scratch) {
    for (int lane = 0; lane < op.batch; lane++) op.run(lane);
  });
}

}  // namespace ISA
