// Ends a lane's drafting once the drafter is too unsure of its chain.
#include "ops.h"
#include "scores.h"

namespace ISA {
namespace {

struct Halt {
  int step, vocab;
  const float *budget, *scores;
  float* surprisal;
  Lane* lanes;
  Row *rows, *sampled, *draft_sampled;

  explicit Halt(const Fields& f)
      : step(f.integer("step")), vocab(f.size("scores", 1)), budget(f.data<float>("budget")),
        scores(f.data<float>("scores")), surprisal(f.data<float>("surprisal")),
        lanes(f.data<Lane>("lanes")), rows(f.data<Row>("rows")), sampled(f.data<Row>("sampled")),
        draft_sampled(f.data<Row>("draft_sampled")) {}

  // The leaves move up behind the shorter chain, and the rows after them become padding.
  void shorten(Lane& lane, int depth) const {
    Row* own = rows + lane.row;
    const int size = 1 + lane.depth + lane.leaves;
    lane.depth = lane.steps = depth, lane.leaves = lane.leaves ? depth : 0;
    for (int at = depth + 1; at <= depth + lane.leaves; at++) {
      own[at] = own[at - depth];
      own[at].entry = own[at].row = lane.row + at;
    }
    std::fill(own + 1 + depth + lane.leaves, own + size, NO_ROW);
    if (sampled) std::copy_n(own, size, sampled + lane.sample);
  }

  void run(int index) const {
    if (!(*budget > 0) || draft_sampled[index].slot < 0) return;
    Lane& lane = lanes[index];
    const float* score = scores + size_t(lane.sample + step) * vocab;
    const float own = log_total(score, vocab) - score[draft_sampled[index].token];
    surprisal[index] = own + (step ? surprisal[index] : 0);
    if (!(surprisal[index] > *budget)) return;
    draft_sampled[index].slot = -1;
    shorten(lane, step + 1);
  }
};

}  // namespace

void halt(Tape& tape, const Fields& fields) {
  const Halt op(fields);
  tape.add_step(fields.integer("batch"), [op](int lane, Scratch) { op.run(lane); });
}

}  // namespace ISA
