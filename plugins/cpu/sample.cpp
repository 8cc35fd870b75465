// From logits to a token: bias, masks, penalties, temperature, filters and a Gumbel draw.
#include "noise.h"
#include "ops.h"
#include "scores.h"

namespace ISA {
namespace {

int collect_above(const float* x, int size, float floor, float* kept) {
  int count = 0;
  for (int i = 0; i < size; i++) {
    kept[count] = x[i];
    count += x[i] >= floor;
  }
  return count;
}

// The least score that min-p, top-k and top-p keep, applied in that order.
float find_cut(const float* scores, int vocab, float top, const Request& request, float* kept) {
  const auto descending = [](float a, float b) { return a > b; };
  float cut = request.min_p > 0 ? top + std::log(request.min_p) : -INFINITY;
  if (request.top_k > 0) {
    const int count = collect_above(scores, vocab, cut, kept);
    if (request.top_k < count) {
      std::nth_element(kept, kept + request.top_k - 1, kept + count, descending);
      cut = kept[request.top_k - 1];
    }
  }
  if (request.top_p < 1) {
    const float total = mass_above(scores, vocab, top, cut);
    // Together, the tokens below this floor weigh less than top-p drops. They need no sorting.
    const float floor = top + std::log(0.5f * (1 - request.top_p) * total / float(vocab));
    const int count = collect_above(scores, vocab, std::max(cut, floor), kept);
    std::sort(kept, kept + count, descending);
    double mass = 0;
    for (int i = 0; i < count && (i == 0 || mass < double(request.top_p) * total); i++) {
      cut = kept[i];
      mass += std::exp(cut - top);
    }
  }
  return cut;
}

struct Sample {
  int step, vocab, width;  // step is -1 for the target; width is that of the logits
  const float *logits, *columns, *draft_scores, *bias;
  float* scores;
  Draw* draws;
  const Draw* draft_draws;
  Row *rows, *sampled;
  const Lane* lanes;
  const Request* requests;
  const int32_t *counts, *masks;

  explicit Sample(const Fields& f)
      : step(f.has("step") ? f.integer("step") : -1), vocab(f.size("scores", 1)),
        width(f.size("logits", 1)), logits(f.data<float>("logits")),
        columns(f.data<float>("columns")), draft_scores(f.data<float>("draft_scores")),
        bias(f.data<float>("bias")), scores(f.data<float>("scores")), draws(f.data<Draw>("draws")),
        draft_draws(f.data<Draw>("draft_draws")), rows(f.data<Row>("rows")),
        sampled(f.data<Row>("sampled")), lanes(f.data<Lane>("lanes")),
        requests(f.data<Request>("requests")), counts(f.data<int32_t>("counts")),
        masks(f.data<int32_t>("masks")) {}

  // Copies logits with non-finite ones as zero, so that a broken draft still proposes from a
  // real distribution. Says whether there were any.
  bool copy_finite(const float* raw, float* to) const {
    Floats broken = {};
    for (int i = 0; i < vocab; i += LANES) {
      const Floats x = load_some(raw + i, vocab - i, 0);
      const auto finite = abs(x) < INFINITY;
      store_some(to + i, vocab - i, finite ? x : Floats{});
      broken = finite ? broken : splat(1.0f);
    }
    return max_of(broken) > 0;
  }

  // The same for logits of only some tokens. The others cannot be drawn.
  bool spread_finite(const float* raw, float* to) const {
    bool broken = false;
    for (int token = 0; token < vocab; token++) {
      const float x = columns[token] < 0 ? 0 : raw[int(columns[token])];
      broken |= !std::isfinite(x);
      to[token] = columns[token] < 0 ? -INFINITY : std::isfinite(x) ? x : 0;
    }
    return broken;
  }

  // A row's history is the request's counts and the drafts before it.
  void penalise(float* score, const Lane& lane, int place, int32_t* seen) const {
    const Request& request = requests[lane.slot];
    std::copy_n(counts + size_t(lane.slot) * vocab, vocab, seen);
    for (int row = lane.row + place; row != lane.row; row = rows[row].parent)
      seen[rows[row].token] += 2;
    for (int token = 0; token < vocab; token++) {
      if (!seen[token]) continue;
      const int times = seen[token] >> 1;
      float& x = score[token];
      x = x > 0 ? x / request.repetition : x * request.repetition;
      x = x - request.frequency * float(times) - (times ? request.presence : 0);
    }
  }

  void adjust(float* score, const Lane& lane, int place, int position, Scratch scratch) const {
    const Request& request = requests[lane.slot];
    if (request.biased)
      for (int token = 0; token < vocab; token++)
        score[token] += bias[size_t(lane.slot) * vocab + token];
    if (request.penalised) penalise(score, lane, place, reinterpret_cast<int32_t*>(scratch.own));
    if (const float temperature = request.temperature; temperature > 0)
      for (int token = 0; token < vocab; token++) score[token] /= temperature;
    if (lane.mask >= 0) {
      const int32_t* mask = masks + size_t(lane.mask + place) * ceil_div(vocab, 32);
      for (int token = 0; token < vocab; token++)
        if (!(mask[token / 32] >> token % 32 & 1)) score[token] = -INFINITY;
    }
    if (position < request.min_length)
      for (int i = 0; i < request.stop_count; i++) score[request.stops[i]] = -INFINITY;
  }

  // The Gumbel argmax of the row's distribution, or for REDRAW of the positive part of p - q.
  // If nothing is left of that (p equals q to rounding), the top token stays.
  int draw_token(int row, const Request& request, Purpose purpose, int position) const {
    const Draw& draw = draws[row];
    const float* score = scores + size_t(row) * vocab;
    int winner = draw.token;
    float best = -INFINITY;
    const auto enter = [&](int token) {
      float weight = score[token] - draw.log_total;
      if (score[token] < draw.cut || !(weight + MOST_NOISE > best)) return;
      const float u = uniform(request, purpose, position, token);
      if (purpose == REDRAW) {
        const float q = probability(draft_scores[size_t(row) * vocab + token], draft_draws[row]);
        const float left = probability(score[token], draw) - q;
        if (left <= 0) return;
        weight = std::log(left);
      }
      const float key = weight - std::log(-std::log(u));
      if (key > best || (key == best && token < winner)) best = key, winner = token;
    };
    enter(draw.token);  // first, because it lifts `best` past most of the vocabulary
    each_contender(score, vocab, draw.cut, draw.log_total, request, purpose, position, best, enter);
    return winner;
  }

  void sample_row(const Lane& lane, int place, int position, const float* raw,
                  Scratch scratch) const {
    const Request& request = requests[lane.slot];
    const int row = lane.sample + place;
    float* score = scores + size_t(row) * vocab;
    const bool broken = columns ? spread_finite(raw, score) : copy_finite(raw, score);
    Draw& draw = draws[row] = {0, broken, -INFINITY, 0, 0};
    if (step < 0 && request.logprobs >= 0) draw.raw_log_total = log_total(score, vocab);
    adjust(score, lane, place, position, scratch);
    const float top = largest(score, vocab);
    if (!std::isfinite(top)) {
      draw.broken = 1;
      return;
    }
    draw.token = int(std::find(score, score + vocab, top) - score);
    if (request.temperature == 0) return;

    draw.cut = find_cut(score, vocab, top, request, reinterpret_cast<float*>(scratch.own));
    draw.log_total = top + std::log(mass_above(score, vocab, top, draw.cut));
    const bool judges = lane.rejection && place < lane.depth;
    const Purpose purpose = !judges ? TOKEN : step < 0 ? REDRAW : DRAFT;
    draw.token = draw_token(row, request, purpose, position);
  }

  void run(int source, Scratch scratch) const {
    Row& own = sampled[source];
    if (own.slot < 0) return;
    const Lane& lane = lanes[own.lane];
    const int place = step < 0 ? source - lane.sample : step;
    const int position = rows[lane.row + place].position + 1;
    sample_row(lane, place, position, logits + size_t(source) * width, scratch);
    if (step < 0) return;
    const int token = rows[lane.row + step + 1].token = draws[lane.sample + step].token;
    const int slot = step + 1 < lane.depth ? own.slot : -1;
    own = {slot,       own.lane,      own.position + 1, token,
           own.cached, own.entry + 1, own.entry,        own.row + 1};
  }
};

}  // namespace

void sample(Tape& tape, const Fields& fields) {
  const Sample op(fields);
  tape.need_own(sizeof(float) * op.vocab);
  tape.add_step(fields.integer("count"), [op](int row, Scratch scratch) { op.run(row, scratch); });
}

}  // namespace ISA
