// How threads share a convolution's backward pass.
//
// A task keeps its own sums of the weights' gradient, so tasks must be few, and a faster core would
// wait for the last. Instead it asks a busy one for half of its panels. A panel's rows are still
// added in their order, so the result does not depend on who does them.
#pragma once

#include "gemm.h"
#include "yield.h"

namespace dk {
namespace {

// Some panels of a task, from the row `first` to the task's last.
struct Job {
  Index worker, task, first;
  Range panels;
};

class Relay {
 public:
  Relay(Arena& arena, const Split& split)
      : split_(split), desks_(arena.take<Desk>(split.workers)) {}

  // Runs the three phases. Tasks with the same panels divide among them the `packed` items of the
  // first, pack(panels, items), and the `finished` items of the last, finish(task, panels, items).
  template <class Pack, class Convolve, class Finish>
  void run(Index packed, Index finished, Pack pack, Convolve convolve, Finish finish) {
    const bool shared = split_.row_groups > 1;
    const auto part = [&](Index task, Index count) {
      return share(count, split_.row_group(task), split_.row_groups);
    };
    if (shared) {
      parallel(split_.tasks(),
               [&](Index task) { pack(split_.panels_of(task), part(task, packed)); });
    }
    for (Index worker = 0; worker < split_.workers; ++worker) desks_[worker].asker = kClosed;
    const auto work = [&](Job job) {
      if (job.panels.size() > 1)
        __atomic_store_n(&desks_[job.worker].asker, kOpen, __ATOMIC_RELEASE);
      convolve(job);
      answer(job.worker, {}, kClosed);
      if (!shared) finish(job.task, job.panels, Range{0, finished});
    };
    Queues queues(split_.tasks(), split_.workers);
    parallel(split_.workers, [&](Index worker) {
      queues.drain(worker, [&](Index task) {
        if (!shared) pack(split_.panels_of(task), Range{0, packed});
        work({worker, task, split_.rows_of(task).first, split_.panels_of(task)});
      });
      for (Job job; (job = ask(worker)).panels.size() > 0;) work(job);
    });
    if (shared) {
      parallel(split_.tasks(),
               [&](Index task) { finish(task, split_.panels_of(task), part(task, finished)); });
    }
  }

  // Between chunks: if anyone has asked, gives away half of the job's panels from `row` on.
  void offer(Job& job, Index row) {
    if (__atomic_load_n(&desks_[job.worker].asker, __ATOMIC_RELAXED) < 0) return;
    const Range given{job.panels.first + job.panels.size() / 2, job.panels.last};
    job.panels.last = given.first;
    answer(job.worker, {0, job.task, row, given}, job.panels.size() > 1 ? kOpen : kClosed);
  }

 private:
  static constexpr Index kOpen = -1, kClosed = -2;

  struct alignas(64) Desk {
    Index asker;  // the worker that waits for this one's answer, or one of the above
    Index answered;
    Job answer;
  };

  void answer(Index worker, Job job, Index next_state) {
    job.worker = __atomic_exchange_n(&desks_[worker].asker, next_state, __ATOMIC_ACQ_REL);
    if (job.worker < 0) return;
    desks_[job.worker].answer = job;
    __atomic_store_n(&desks_[job.worker].answered, 1, __ATOMIC_RELEASE);
  }

  // Only a worker in the middle of a job is open, so an answer comes even if workers run in turn.
  Job ask(Index worker) {
    Desk& own = desks_[worker];
    for (Index turn = 1; turn < split_.workers; ++turn) {
      Index open = kOpen;
      own.answered = 0;
      if (!__atomic_compare_exchange_n(&desks_[(worker + turn) % split_.workers].asker, &open,
                                       worker, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
        continue;
      }
      while (!__atomic_load_n(&own.answered, __ATOMIC_ACQUIRE)) yield_thread();
      if (own.answer.panels.size() > 0) return own.answer;
    }
    return {};
  }

  const Split& split_;
  Desk* desks_;
};

// Lists what a job needs after multiplying the panel `index` of some rows: their gradient so far,
// and then their next panel or else the start of the next rows, which read `next_dy`.
inline void prefetch_backward(Prefetcher& prefetcher, const ConvBackwardCall& call, Range panels,
                              Index index, Range rows, Range next_rows, Range next_dy) {
  const Panel panel(index, call.x.columns);
  const bool last = index + 1 == panels.last;
  const Panel next(last ? panels.first : index + 1, call.x.columns);
  prefetcher.add(call.sink.partial, rows, {panel.first, panel.last});
  if (last) {
    prefetcher.add(call.dy.partial, next_dy, {0, call.dy.partial.columns});
    prefetcher.add(call.dy.values, next_dy, {0, call.dy.partial.columns});
  }
  prefetcher.add(call.x, last ? next_rows : rows, {next.first, next.last});
}

}  // namespace
}  // namespace dk
