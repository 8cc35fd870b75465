// The records of plugins/records.py, which says what each field means. A test holds them equal.
#pragma once
#include <cstdint>

constexpr int PAGE = 16, MAX_K = 15, MAX_STOPS = 32, MAX_LOGPROBS = 20, SPLIT = 256;

enum Status : int32_t { RUNNING, STOPPED, LENGTH, BROKEN };
enum Purpose : int32_t { TOKEN, DRAFT, ACCEPT, REDRAW, PURPOSES };
enum Ending : int32_t { STORE, ADD, SWIGLU };

struct Request {
  int32_t length, draft_length, previous, last, status, rounds, generation, limit, min_length;
  uint32_t seed_low, seed_high;
  int32_t choice, rejection;
  float temperature;
  int32_t top_k;
  float top_p, min_p, repetition, frequency, presence;
  int32_t penalised, biased, logprobs, stop_count, stops[MAX_STOPS];
};

struct Plan {
  int32_t slot, depth, hosted, masked, drafts[MAX_K];
};

struct Lane {
  int32_t slot, depth, steps, rejection, masked;
};

struct Row {
  int32_t slot, position, token, cached, branch;
};

struct Draw {
  int32_t token, broken;
  float cut, log_total, raw_log_total;
};

struct Move {
  int32_t slot, position, branch, count;
};

struct Result {
  int32_t slot, generation, status, depth, accepted, emitted, length, target_length, draft_length;
  int32_t tokens[MAX_K + 1];
};

struct Logprob {
  float logprob;
  int32_t top_tokens[MAX_LOGPROBS];
  float top_logprobs[MAX_LOGPROBS];
};

constexpr Row NO_ROW = {-1, 0, 0, 0, 0};
