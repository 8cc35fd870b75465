// Attention over a request's pages and then its branch.
//
// A task takes up to 32 queries (rows times grouped heads) of one lane and KV head, so keys are
// read once for all of them. Branch positions are first copied into blocks of their own. From
// there on nothing knows where pages end, which is why a row's bits do not depend on it.
#include "kv.h"
#include "ops.h"

namespace ISA {
namespace {

constexpr int TASK_QUERIES = 32, SPLIT_BLOCKS = SPLIT / PAGE;
// Scores grow in at least two vectors a query, so wide vectors take two blocks at once.
constexpr int SCORED = PARTS > 1 ? 1 : 2, TILE = SUMS / (SCORED * PARTS);
constexpr int AHEAD = 4;  // how many blocks before their use keys and values are prefetched
static_assert(PAGE == PANEL);

struct Query {
  const float* vector;
  float* out;  // the weighted sum of values so far, not yet divided by `total`
  int first, position;  // the first and the last that it sees
  float top, total;
};

// A split's keys and values, block by block, and after each what is read next. Pages lie far
// apart, where the hardware would not look, so the kernels prefetch all the way.
struct Split {
  int start, blocks, head_dim;
  bool open;  // whether a window hides nothing of it
  const Half *keys[SPLIT_BLOCKS + SCORED + AHEAD], *values[SPLIT_BLOCKS + AHEAD];
};

// Scores of Q queries against the keys of SCORED blocks.
template <int Q>
void score_blocks(const Query* queries, const Half* const* keys, int head_dim, float* scores) {
  constexpr int V = SCORED * PARTS;
  Floats sums[Q][V] = {};
  for (int pair = 0; pair < head_dim; pair += 2) {
    EACH(b, SCORED) prefetch(keys[b + AHEAD] + pair * PAGE);
    EACH(i, 2) {
      Floats key[V];
      EACH(v, V) key[v] = load_halves(keys[v / PARTS] + (pair + i) * PAGE + v % PARTS * LANES);
      EACH(q, Q) {
        const Floats x = splat(queries[q].vector[pair + i]);
        EACH(v, V) sums[q][v] = fma(key[v], x, sums[q][v]);
      }
    }
  }
  EACH(q, Q) EACH(v, V) store(scores + q * SPLIT + v * LANES, sums[q][v]);
}

// Each query's weighted sum of a split's values, for V vectors from `at`. The last vector of a
// head may be SHORT of half its lanes.
template <int Q, int V, bool SHORT = false>
void weigh_values(const Split& split, int blocks, int at, const float* weights, float* sums) {
  Floats running[Q][V] = {};
  const int size = split.head_dim;
  for (int b = 0; b < blocks; b++) {
    const Half *values = split.values[b] + at, *ahead = split.values[b + AHEAD] + at;
    for (int place = 0; place < PAGE; place++, values += size, ahead += size, weights++) {
      EACH(line, (V * LANES + 31) / 32) prefetch(ahead + 32 * line);
      Floats value[V];
      EACH(v, V) {
        Half lanes[LANES] = {};
        std::memcpy(lanes, values + v * LANES, sizeof lanes / (SHORT ? 2 : 1));
        value[v] = load_halves(lanes);
      }
      EACH(q, Q) {
        const Floats weight = splat(weights[q * SPLIT]);
        EACH(v, V) running[q][v] = fma(value[v], weight, running[q][v]);
      }
    }
  }
  EACH(q, Q) EACH(v, V) store(sums + q * MAX_HEAD_DIM + at + v * LANES, running[q][v]);
}

struct Softmax {
  float top, total;
};

// Turns the scores from `hidden` up to `seen` into weights, and the rest of `size` into exact zeros.
Softmax exponentiate(float* scores, int hidden, int seen, int size, float scale) {
  if (seen <= 0 || hidden >= size) {
    std::fill_n(scores, size, 0.0f);
    return {-INFINITY, 0};
  }
  std::fill(scores + std::min(seen, size), scores + size, -INFINITY);
  std::fill_n(scores, std::max(hidden, 0), -INFINITY);
  Floats tops = splat(-INFINITY), totals = {};
  for (int i = 0; i < size; i += LANES) tops = max(tops, load<Floats>(scores + i) * scale);
  const float top = max_of(tops);
  for (int i = 0; i < size; i += LANES) {
    const Floats weights = exp(load<Floats>(scores + i) * scale - top);
    store(scores + i, weights);
    accumulate(totals, weights);
  }
  return {top, sum_of(totals)};
}

void merge(Query& query, Softmax part, const float* sums, int head_dim) {
  const float top = std::max(query.top, part.top);
  const Floats factors = exp(Floats{query.top - top, part.top - top});
  const float old = factors[0], fresh = factors[1];
  for (int i = 0; i < head_dim; i++) query.out[i] = query.out[i] * old + sums[i] * fresh;
  query.total = query.total * old + part.total * fresh;
  query.top = top;
}

// Folds a split into each of `size` queries.
template <int Q>
void attend_split(Query* queries, int size, const Split& split) {
  if constexpr (Q > 1)
    if (size < Q) return attend_split<Q - 1>(queries, size, split);
  const int reach = queries[Q - 1].position + 1 - split.start, head_dim = split.head_dim;
  if (reach <= 0) return;
  const int used = std::min(split.blocks, ceil_div(reach, PAGE));
  alignas(64) float weights[Q * SPLIT], sums[Q * MAX_HEAD_DIM];

  for (int b = 0; b < used; b += SCORED)
    score_blocks<Q>(queries, split.keys + b, head_dim, weights + b * PAGE);
  Softmax parts[Q];
  const float scale = 1 / std::sqrt(float(head_dim));
  for (int q = 0; q < Q; q++) {
    const int seen = queries[q].position + 1 - split.start;
    const int hidden = split.open ? 0 : queries[q].first - split.start;
    parts[q] = exponentiate(weights + q * SPLIT, hidden, seen, used * PAGE, scale);
  }

  constexpr int V = Q * 4 <= SUMS ? 4 : 2;
  int at = 0;
  for (; at + V * LANES <= head_dim; at += V * LANES)
    weigh_values<Q, V>(split, used, at, weights, sums);
  for (; at + LANES <= head_dim; at += LANES) weigh_values<Q, 1>(split, used, at, weights, sums);
  if constexpr (LANES > 8)
    if (at < head_dim) weigh_values<Q, 1, true>(split, used, at, weights, sums);
  for (int q = 0, end = split.start + SPLIT; q < Q; q++)
    if (queries[q].position >= split.start && (split.open || queries[q].first < end))
      merge(queries[q], parts[q], sums + q * MAX_HEAD_DIM, head_dim);
}

// A run of one lane's queries. Query i belongs to row i / group.
struct Tile {
  int first, size;
};

// How many entries lie between a leaf and its parent. Those are other tokens at its positions, so a
// leaf shares no tile. It is 0 for every other row.
int skipped(const Row& row) { return row.parent < 0 ? 0 : std::max(0, row.entry - 1 - row.parent); }

struct Attention {
  const Row* rows;
  const float *query, *sinks;
  float* out;
  Branch branch;
  Pool pool;
  int layer, count, heads, group, tile_size, tiles;  // the last is the most that any packing needs
  int window;                                         // 0 is none
  bool block, anchored, first_split;

  Attention(const Fields& f, int threads)
      : rows(f.data<Row>("rows")), query(f.data<float>("query")), sinks(f.data<float>("sinks")),
        out(f.data<float>("out")), branch(f), pool(f), layer(f.integer("layer")),
        count(f.integer("count")), heads(f.size("query", 1)), group(heads / pool.kv_heads),
        window(f.has("window") ? f.integer("window") : 0), block(f.integer("block")),
        anchored(f.integer("anchored")), first_split(f.integer("first_split")) {
    const int queries = count * group;
    tile_size = std::min(TASK_QUERIES, ceil_div(queries, ceil_div(threads, pool.kv_heads)));
    tiles = (queries + f.integer("batch") * (tile_size - 1)) / tile_size;
  }

  // A thread's own scratch holds the tiles, and then the tail.
  size_t tail_at() const { return ceil_div(tiles * sizeof(Tile), 64) * 64; }

  void find_tiles(Scratch scratch) const {
    Tile *next = reinterpret_cast<Tile*>(scratch.own), *last = next + tiles;
    for (int row = 0, end; row < count; row = end) {
      for (end = row + 1; end < count && rows[end].slot == rows[row].slot && !skipped(rows[end]);)
        end++;
      if (rows[row].slot < 0) continue;
      for (int first = row * group; first < end * group; first += tile_size)
        *next++ = {first, std::min(tile_size, end * group - first)};
    }
    std::fill(next, last, Tile{0, 0});
  }

  // Copies the last, partly filled page and the branch up to `last` into blocks at `tail`.
  // All else in them is zero, because what a page holds past its length is garbage.
  void gather_tail(const Row& last, int head, Half* tail) const {
    const int size = pool.head_dim, start = last.cached / PAGE * PAGE, kept = last.cached - start;
    std::fill_n(tail, ((last.position - start) / PAGE + 1) * Block::halves(size), Half(0));
    if (kept) {
      const Block from = pool.block(last.slot, start, layer, head), to = {tail, size};
      typedef int16_t Places __attribute__((vector_size(PAGE * sizeof(Half))));
      Places owned;
      EACH(place, PAGE) owned[place] = place < kept ? -1 : 0;
      for (int i = 0; i < size * PAGE; i += PAGE)
        store(to.keys + i, load<Places>(from.keys + i) & owned);
      std::copy_n(from.values(), kept * size, to.values());
    }
    for (int position = last.cached; position <= last.position; position++) {
      const Block to = {tail + (position - start) / PAGE * Block::halves(size), size};
      const int behind = last.position - position;
      const int at = last.entry - (behind ? behind + skipped(last) : 0);
      to.put(position % PAGE, branch.key(layer, at, head), branch.value(layer, at, head));
    }
  }

  Split find_split(int start, const Row& last, int head, Half* tail) const {
    const int size = pool.head_dim, whole = last.cached / PAGE, end = last.position / PAGE;
    const auto block_at = [&](int b) {
      const int page = std::min(start / PAGE + b, end);
      return page < whole ? pool.block(last.slot, page * PAGE, layer, head)
                          : Block{tail + (page - whole) * Block::halves(size), size};
    };
    Split split = {start, std::min(SPLIT_BLOCKS, end + 1 - start / PAGE), size, first_split && !start, {}, {}};
    for (int b = 0; b < split.blocks; b++) {
      const Block found = block_at(b);
      split.keys[b] = found.keys, split.values[b] = found.values();
    }
    for (int b = 0; b < SCORED + AHEAD; b++) split.keys[split.blocks + b] = block_at(b).values();
    for (int b = 0; b < AHEAD; b++)
      split.values[split.blocks + b] = block_at(split.blocks + b).keys;
    return split;
  }

  // The last entry that a row sees, as if that were a row.
  Row furthest(Row row) const {
    if (block) row.position += row.parent - row.entry, row.entry = row.parent;
    return row;
  }

  int first_seen(const Row& row) const {
    return window ? std::max(0, (anchored ? row.cached : row.position) + 1 - window) : 0;
  }

  void run(int task, Scratch scratch) const {
    const Tile tile = reinterpret_cast<const Tile*>(scratch.own)[task % tiles];
    if (!tile.size) return;
    const int head = task / tiles, size = pool.head_dim;
    Query queries[TASK_QUERIES];
    for (int q = 0; q < tile.size; q++) {
      const int row = (tile.first + q) / group, member = (tile.first + q) % group;
      const size_t at = (size_t(row) * heads + head * group + member) * size;
      std::fill_n(out + at, size, 0.0f);
      queries[q] = {query + at, out + at, first_seen(rows[row]), furthest(rows[row]).position,
                    -INFINITY,  0};
      if (sinks) queries[q].top = sinks[head * group + member], queries[q].total = 1;
    }

    const Row last = furthest(rows[(tile.first + tile.size - 1) / group]);
    Half* tail = reinterpret_cast<Half*>(scratch.own + tail_at());
    gather_tail(last, head, tail);
    const int first = queries[0].first / SPLIT * SPLIT;
    for (int start = first_split ? 0 : first; start <= last.position;) {
      const Split split = find_split(start, last, head, tail);
      for (int q = 0; q < tile.size; q += TILE)
        attend_split<TILE>(queries + q, tile.size - q, split);
      start = std::max(start + SPLIT, first);
    }
    for (int q = 0; q < tile.size; q++)
      for (int i = 0; i < size; i++) queries[q].out[i] /= queries[q].total;
  }
};

}  // namespace

void attention(Tape& tape, const Fields& fields) {
  const Attention op(fields, tape.threads);
  // A draft's later steps have one row, but up to MAX_K earlier ones in the branch.
  const int tail_blocks = ceil_div(std::max(op.count, MAX_K + 1), PAGE) + 1;
  tape.need_own(op.tail_at() + tail_blocks * Block::halves(op.pool.head_dim) * sizeof(Half));
  tape.add_step(
      op.pool.kv_heads * op.tiles, [op](int task, Scratch scratch) { op.run(task, scratch); },
      [op](Scratch scratch) { op.find_tiles(scratch); });
}

}  // namespace ISA
