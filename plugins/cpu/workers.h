// The resident threads that replay tapes.
#pragma once
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "tape.h"

// Threads claim tasks from one counter, and a step ends when its tasks are done, not when every
// thread has arrived. So a thread that the system takes away delays only the task that it holds.
class Workers {
 public:
  explicit Workers(int threads);  // counting the caller
  ~Workers();
  void replay(const Tape& tape);

 private:
  struct alignas(64) Line {
    char bytes[64];
  };

  void serve(int thread);
  void work(int thread);
  void stop();

  std::vector<std::thread> threads_;
  std::vector<Line> shared_;
  std::vector<std::vector<Line>> own_;
  const Tape* tape_ = nullptr;

  alignas(64) std::atomic<int64_t> claimed_{0};   // tasks, counted across the whole tape
  alignas(64) std::atomic<int64_t> finished_{0};
  alignas(64) std::atomic<int> busy_{0};          // helpers that have not left this replay
  std::atomic<uint64_t> replays_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};
