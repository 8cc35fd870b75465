// Gives each leaf of a tree its token: the drafter's runner-up at that place.
#include "noise.h"
#include "ops.h"

namespace ISA {
namespace {

struct Leaves {
  int steps, vocab;
  const float* scores;
  const Lane* lanes;
  const Request* requests;
  Row* rows;

  int runner_up(const Lane& lane, const float* score, const Row& draft) const {
    int winner = 0;
    float best = -INFINITY;
    for (int token = 0; token < vocab; token++)
      if (score[token] > best && token != draft.token) best = score[token], winner = token;
    const Request& request = requests[lane.slot];
    if (request.temperature == 0) return winner;

    best = -INFINITY;
    const Purpose purpose = lane.rejection ? REDRAW : TOKEN;
    const auto enter = [&](int token) {
      if (token == draft.token || !(score[token] + MOST_NOISE > best)) return;
      const float u = uniform(request, purpose, draft.position, token);
      const float key = score[token] - std::log(-std::log(u));
      if (key > best) best = key, winner = token;
    };
    enter(winner);  // first, because it lifts `best` past most of the vocabulary
    each_contender(score, vocab, -INFINITY, 0, request, purpose, draft.position, best, enter);
    return winner;
  }

  void run(int task) const {
    const Lane& lane = lanes[task / steps];
    const int place = task % steps;
    if (lane.slot < 0 || place >= lane.leaves) return;
    Row* draft = rows + lane.row + 1 + place;
    draft[lane.depth].token = runner_up(lane, scores + size_t(lane.sample + place) * vocab, *draft);
  }
};

}  // namespace

void leaves(Tape& tape, const Fields& f) {
  const Leaves op = {f.integer("steps"),    f.size("scores", 1),         f.data<float>("scores"),
                     f.data<Lane>("lanes"), f.data<Request>("requests"), f.data<Row>("rows")};
  tape.add_step(f.integer("batch") * op.steps, [op](int task, Scratch) { op.run(task); });
}

}  // namespace ISA
