// Decides what each lane emits, and advances its request.
#include "noise.h"
#include "ops.h"

namespace ISA {
namespace {

Status status_after(const Request& request, int token, int length) {
  for (int i = 0; i < request.stop_count; i++)
    if (request.stops[i] == token) return STOPPED;
  return length >= request.limit ? LENGTH : RUNNING;
}

struct Verify {
  int k, vocab;
  const float *logits, *scores, *draft_scores;
  const Draw *draws, *draft_draws;
  Move *moves, *draft_moves;
  const Row* rows;
  const Lane* lanes;
  Request* requests;
  int32_t* counts;
  Result* results;
  Logprob* logprobs;

  explicit Verify(const Fields& f)
      : k(f.integer("k")), vocab(f.size("logits", 1)), logits(f.data<float>("logits")),
        scores(f.data<float>("scores")), draft_scores(f.data<float>("draft_scores")),
        draws(f.data<Draw>("draws")), draft_draws(f.data<Draw>("draft_draws")),
        moves(f.data<Move>("moves")), draft_moves(f.data<Move>("draft_moves")),
        rows(f.data<Row>("rows")), lanes(f.data<Lane>("lanes")),
        requests(f.data<Request>("requests")), counts(f.data<int32_t>("counts")),
        results(f.data<Result>("results")), logprobs(f.data<Logprob>("logprobs")) {}

  // Whether `row` accepts the draft in the row after it.
  bool accepts(const Lane& lane, int row) const {
    const Row& next = rows[row + 1];
    if (!lane.rejection) return next.token == draws[row].token;
    const size_t at = size_t(row) * vocab + next.token;
    const float p = probability(scores[at], draws[row]);
    const float q = probability(draft_scores[at], draft_draws[row]);
    return uniform(requests[lane.slot], ACCEPT, next.position, 0) * q < p;
  }

  void decide(const Lane& lane, int first, Result& result) const {
    const Request& request = requests[lane.slot];
    while (result.status == RUNNING && result.accepted == result.emitted) {
      const int row = first + result.accepted;
      if (draws[row].broken) {
        result.status = BROKEN, result.accepted = result.emitted = 0;
        return;
      }
      const bool agreed = result.accepted < lane.depth && accepts(lane, row);
      const int token = agreed ? rows[row + 1].token : draws[row].token;
      result.tokens[result.emitted++] = token;
      result.accepted += agreed;
      result.status = status_after(request, token, request.length + result.emitted);
    }
  }

  void report(int row, int token, int count) const {
    const float* raw = logits + size_t(row) * vocab;
    Logprob& out = logprobs[row];
    int32_t* best = out.top_tokens;
    for (int next = 0, held = 0; count && next < vocab; next++) {
      if (held == count && raw[next] <= raw[best[count - 1]]) continue;
      int at = held < count ? held++ : count - 1;
      for (; at > 0 && raw[next] > raw[best[at - 1]]; at--) best[at] = best[at - 1];
      best[at] = next;
    }
    out.logprob = raw[token] - draws[row].raw_log_total;
    for (int i = 0; i < count; i++) out.top_logprobs[i] = raw[best[i]] - draws[row].raw_log_total;
  }

  void run(int index) const {
    const Lane& lane = lanes[index];
    Result& result = results[index] = Result{};
    result.slot = lane.slot;
    moves[index].count = 0;
    if (draft_moves) draft_moves[index].count = 0;
    if (lane.slot < 0) return;

    Request& request = requests[lane.slot];
    const int first = index * (k + 1), length = request.length;
    decide(lane, first, result);
    result.target_length = result.emitted ? length + result.accepted : length - 1;
    moves[index] = {lane.slot, length - 1, first, result.target_length - (length - 1)};
    if (lane.steps && result.emitted) {
      const int kept = length + std::min(result.accepted, lane.steps - 1);
      draft_moves[index] = {lane.slot, request.draft_length, first, kept - request.draft_length};
      request.draft_length = kept;
    }
    for (int place = 0; place < result.emitted; place++) {
      const int token = result.tokens[place];
      request.previous = request.last, request.last = token;
      if (request.penalised) counts[size_t(lane.slot) * vocab + token] += 2;
      if (request.logprobs >= 0) report(first + place, token, request.logprobs);
    }
    result.length = request.length += result.emitted;
    result.draft_length = request.draft_length;
    result.generation = request.generation, result.depth = lane.depth;
    request.status = result.status, request.rounds++;
  }
};

}  // namespace

void verify(Tape& tape, const Fields& fields) {
  const Verify op(fields);
  tape.add_step(fields.integer("batch"), [op](int lane, Scratch) { op.run(lane); });
}

}  // namespace ISA
