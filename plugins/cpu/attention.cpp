// Causal attention over a request's pages and then its branch.
//
// A task takes up to 32 queries (rows times grouped heads) of one lane and KV head, so keys are
// read once for all of them. Branch positions are first copied into blocks of their own. From
// there on nothing knows where pages end, which is why a row's bits do not depend on it.
#include "kv.h"
#include "ops.h"

namespace ISA {
namespace {

constexpr int TASK_QUERIES = 32, TILE = 5, SPLIT_BLOCKS = SPLIT / PAGE;

struct Query {
  const float* vector;
  float* out;  // the weighted sum of values so far, not yet divided by `total`
  int position;
  float top, total;
};

// Scores of Q queries against a block's keys. The next block's keys and this one's values are
// fetched meanwhile: pages lie far apart, where the hardware would not look.
template <int Q>
void score_block(const Query* queries, Block block, const Half* next, float* scores) {
  F8 sums[Q][2] = {};
  for (int i = 0; i < block.head_dim; i++) {
    __builtin_prefetch((i % 2 ? block.values() : next) + i / 2 * 2 * PAGE, 0, 2);
    const F8 low = load_halves(block.keys + i * PAGE), high = load_halves(block.keys + i * PAGE + 8);
    for (int q = 0; q < Q; q++) {
      const F8 x = splat(queries[q].vector[i]);
      sums[q][0] = fma(low, x, sums[q][0]);
      sums[q][1] = fma(high, x, sums[q][1]);
    }
  }
  for (int q = 0; q < Q; q++)
    for (int half = 0; half < 2; half++) store(scores + q * SPLIT + 8 * half, sums[q][half]);
}

// Adds a block's values, weighted, to V vectors of each query's sum, starting at `at`.
template <int Q, int V>
INLINE void weigh_values(Block block, int at, const float* weights, float* sums) {
  F8 running[Q][V];
  for (int q = 0; q < Q; q++)
    for (int v = 0; v < V; v++) running[q][v] = load<F8>(sums + q * block.head_dim + at + 8 * v);
  for (int place = 0; place < PAGE; place++) {
    for (int v = 0; v < V; v++) {
      const F8 value = load_halves(block.values() + place * block.head_dim + at + 8 * v);
      for (int q = 0; q < Q; q++)
        running[q][v] = fma(value, splat(weights[q * SPLIT + place]), running[q][v]);
    }
  }
  for (int q = 0; q < Q; q++)
    for (int v = 0; v < V; v++) store(sums + q * block.head_dim + at + 8 * v, running[q][v]);
}

struct Softmax {
  float top, total;
};

// Turns the first `seen` of `size` scores into weights, and the rest into exact zeros.
Softmax exponentiate(float* scores, int seen, int size, float scale) {
  if (seen <= 0) {
    std::fill_n(scores, size, 0.0f);
    return {-INFINITY, 0};
  }
  std::fill(scores + std::min(seen, size), scores + size, -INFINITY);
  F8 tops = splat(-INFINITY), totals = {};
  for (int i = 0; i < size; i += 8) tops = max(tops, load<F8>(scores + i) * scale);
  const float top = max_of(tops);
  for (int i = 0; i < size; i += 8) {
    const F8 weights = exp(load<F8>(scores + i) * scale - top);
    store(scores + i, weights);
    totals += weights;
  }
  return {top, sum_of(totals)};
}

void merge(Query& query, Softmax part, const float* sums, int head_dim) {
  const float top = std::max(query.top, part.top);
  const F8 factors = exp(F8{query.top - top, part.top - top});
  for (int i = 0; i < head_dim; i++) query.out[i] = query.out[i] * factors[0] + sums[i] * factors[1];
  query.total = query.total * factors[0] + part.total * factors[1];
  query.top = top;
}

// Folds the split that begins at `start` into each of `size` queries.
template <int Q>
void attend_split(Query* queries, int size, const Block* blocks, int start) {
  if constexpr (Q > 1)
    if (size < Q) return attend_split<Q - 1>(queries, size, blocks, start);
  const int reach = queries[Q - 1].position + 1 - start, head_dim = blocks[0].head_dim;
  if (reach <= 0) return;
  const int used = std::min(SPLIT_BLOCKS, ceil_div(reach, PAGE));
  alignas(32) float weights[Q * SPLIT], sums[Q * MAX_HEAD_DIM];

  for (int b = 0; b < used; b++)
    score_block<Q>(queries, blocks[b], blocks[std::min(b + 1, used - 1)].keys, weights + b * PAGE);
  Softmax parts[Q];
  const float scale = 1 / std::sqrt(float(head_dim));
  for (int q = 0; q < Q; q++)
    parts[q] = exponentiate(weights + q * SPLIT, queries[q].position + 1 - start, used * PAGE, scale);

  constexpr int V = Q <= 2 ? 4 : 2;  // as many running sums as the registers hold
  std::fill_n(sums, Q * head_dim, 0.0f);
  for (int b = 0; b < used; b++) {
    int at = 0;
    for (; at + 8 * V <= head_dim; at += 8 * V) weigh_values<Q, V>(blocks[b], at, weights + b * PAGE, sums);
    for (; at < head_dim; at += 8) weigh_values<Q, 1>(blocks[b], at, weights + b * PAGE, sums);
  }
  for (int q = 0; q < Q; q++)
    if (queries[q].position >= start) merge(queries[q], parts[q], sums + q * head_dim, head_dim);
}

struct Attention {
  const Row* rows;
  const float* query;
  float* out;
  Branch branch;
  Pool pool;
  int layer, width, heads, task_queries, parts;

  Attention(const Fields& f, int threads)
      : rows(f.data<Row>("rows")), query(f.data<float>("query")), out(f.data<float>("out")),
        branch(f), pool(f), layer(f.integer("layer")), width(f.integer("width")),
        heads(f.size("query", 1)) {
    const int queries = width * heads / pool.kv_heads;
    const int wanted = ceil_div(threads, f.integer("batch") * pool.kv_heads);
    task_queries = std::min(TASK_QUERIES, ceil_div(queries, wanted));
    parts = ceil_div(queries, task_queries);
  }

  // Copies the last, partly filled page and the branch up to `last` into blocks at `tail`.
  // All else in them is zero, because what a page holds past its length is garbage.
  void gather_tail(const Row& last, int head, Half* tail) const {
    const int size = pool.head_dim, start = last.cached / PAGE * PAGE, kept = last.cached - start;
    std::fill_n(tail, ((last.position - start) / PAGE + 1) * Block::halves(size), Half(0));
    if (kept) {
      const Block from = pool.block(last.slot, start, layer, head), to = {tail, size};
      const S16 owned = S16{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} < int16_t(kept);
      for (int i = 0; i < size; i++) store(to.keys + i * PAGE, load<S16>(from.keys + i * PAGE) & owned);
      std::copy_n(from.values(), kept * size, to.values());
    }
    for (int position = last.cached; position <= last.position; position++) {
      const Block to = {tail + (position - start) / PAGE * Block::halves(size), size};
      const int at = last.branch + position - last.cached;
      to.put(position % PAGE, branch.key(layer, at, head), branch.value(layer, at, head));
    }
  }

  void run(int task, Scratch scratch) const {
    const int part = task % parts, head = task / parts % pool.kv_heads;
    const int lane = task / parts / pool.kv_heads, group = heads / pool.kv_heads, size = pool.head_dim;
    Query queries[TASK_QUERIES];
    int count = 0;
    Row last = NO_ROW;
    for (int i = part * task_queries; i < std::min((part + 1) * task_queries, width * group); i++) {
      const int row = lane * width + i / group;
      if (rows[row].slot < 0) continue;
      last = rows[row];
      const size_t at = (size_t(row) * heads + head * group + i % group) * size;
      std::fill_n(out + at, size, 0.0f);
      queries[count++] = {query + at, out + at, last.position, -INFINITY, 0};
    }
    if (!count) return;

    Half* tail = reinterpret_cast<Half*>(scratch.own);
    gather_tail(last, head, tail);
    const int whole = last.cached / PAGE;
    for (int start = 0; start <= last.position; start += SPLIT) {
      Block blocks[SPLIT_BLOCKS];
      for (int b = 0, page = start / PAGE; b < SPLIT_BLOCKS && page <= last.position / PAGE; b++, page++)
        blocks[b] = page < whole ? pool.block(last.slot, page * PAGE, layer, head)
                                 : Block{tail + (page - whole) * Block::halves(size), size};
      for (int q = 0; q < count; q += TILE) attend_split<TILE>(queries + q, count - q, blocks, start);
    }
    for (int q = 0; q < count; q++)
      for (int i = 0; i < size; i++) queries[q].out[i] /= queries[q].total;
  }
};

}  // namespace

void attention(Tape& tape, const Fields& fields) {
  const Attention op(fields, tape.threads);
  // A draft's later steps have one row, but up to MAX_K earlier ones in the branch.
  const int tail_blocks = ceil_div(std::max(op.width, MAX_K + 1), PAGE) + 1;
  tape.need_own(tail_blocks * Block::halves(op.pool.head_dim) * sizeof(Half));
  tape.add_step(fields.integer("batch") * op.pool.kv_heads * op.parts,
                [op](int task, Scratch scratch) { op.run(task, scratch); });
}

}  // namespace ISA
