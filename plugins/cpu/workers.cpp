// The resident threads that replay tapes.
#include "workers.h"

#include <chrono>

namespace {

// Long enough to span the host's work between two rounds; after that an idle thread sleeps.
constexpr auto IDLE_SPIN = std::chrono::microseconds(500);

// Spins briefly, then yields on each try, in case what it waits for needs this core.
template <class Ready>
void wait_until(Ready ready) {
  for (int tries = 0; !ready(); tries++) {
    if (tries > 2000) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

}  // namespace

void Tape::add_step(int tasks, decltype(Step::run) run, decltype(Step::enter) enter) {
  steps.push_back({tasks, std::move(run), std::move(enter)});
}

Workers::Workers(int threads) : own_(threads) {
  try {
    for (int thread = 1; thread < threads; thread++)
      threads_.emplace_back(&Workers::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Workers::~Workers() { stop(); }

void Workers::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    replays_++;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::replay(const Tape& tape) {
  const auto grow = [](std::vector<Line>& lines, size_t bytes) {
    lines.resize(std::max(lines.size(), bytes / sizeof(Line) + 1));
  };
  grow(shared_, tape.shared_bytes);
  for (auto& own : own_) grow(own, tape.own_bytes);
  tape_ = &tape;
  claimed_ = finished_ = 0;
  busy_ = int(threads_.size());
  {
    std::lock_guard lock(mutex_);
    replays_++;
  }
  wake_.notify_all();
  work(0);
  wait_until([&] { return busy_ == 0; });
}

void Workers::serve(int thread) {
  for (uint64_t seen = 0;; seen++) {
    const auto called = [&] { return replays_ != seen; };
    const auto deadline = std::chrono::steady_clock::now() + IDLE_SPIN;
    wait_until([&] { return called() || std::chrono::steady_clock::now() > deadline; });
    if (!called()) {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, called);
    }
    if (stopping_) return;
    work(thread);
    busy_--;
  }
}

void Workers::work(int thread) {
  const Scratch scratch = {shared_[0].bytes, own_[thread][0].bytes};
  int64_t first = 0, task = claimed_++;
  for (const Step& step : tape_->steps) {
    if (task < first + step.tasks) {
      wait_until([&] { return finished_.load(std::memory_order_acquire) >= first; });
      if (step.enter) step.enter(scratch);
    }
    for (; task < first + step.tasks; task = claimed_++) {
      step.run(int(task - first), scratch);
      finished_.fetch_add(1, std::memory_order_release);
    }
    first += step.tasks;
  }
}
