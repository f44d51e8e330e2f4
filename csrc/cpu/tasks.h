// Threads, which are PyTorch's, and scratch memory, which Python allocates.
#pragma once

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(at, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(at, bytes) ((void)0)
#endif

#include "dispatch.h"
#include "vector.h"

namespace dk {
namespace {

// Runs body(task) for each task. A task's work never depends on its thread, so results repeat.
template <class Body>
void parallel(Index tasks, Body body) {
  const auto range = [](Index first, Index last, void* context) {
    FlushDenormals flush;
    for (Index task = first; task < last; ++task) (*static_cast<Body*>(context))(task);
  };
  if (tasks == 1) return range(0, 1, &body);
  FlushDenormals keep(false);  // or a thread that starts now would flush them for good
  parallel_for(0, tasks, 1, range, &body);
}

struct Range {
  Index first, last;
  Index size() const { return last - first; }
};

inline Range share(Index items, Index part, Index parts) {
  return {items * part / parts, items * (part + 1) / parts};
}

// Each worker has an equal run of the tasks, whose rows its cache may still hold. When those are
// done it takes what others have not begun.
class Queues {
 public:
  Queues(Index tasks, Index workers) : tasks_(tasks), count_(lesser(workers, kMost)) {
    for (Index i = 0; i < count_; ++i) queues_[i].next = share(tasks, i, count_).first;
  }

  template <class Body>
  void drain(Index worker, Body body) {
    for (Index turn = 0; turn < (tasks_ > count_ ? count_ : 1); ++turn) {
      const Index i = (worker + turn) % count_, last = share(tasks_, i, count_).last;
      Index* next = &queues_[i].next;
      while (__atomic_load_n(next, __ATOMIC_RELAXED) < last) {
        if (const Index task = __atomic_fetch_add(next, 1, __ATOMIC_RELAXED); task < last)
          body(task);
      }
    }
  }

 private:
  static constexpr Index kMost = 64;
  Index tasks_, count_;
  struct alignas(64) {
    Index next;
  } queues_[kMost];
};

// Runs body(task, worker) for each task.
template <class Body>
void parallel(Index tasks, Index workers, Body body) {
  Queues queues(tasks, workers);
  parallel(workers,
           [&](Index worker) { queues.drain(worker, [&](Index task) { body(task, worker); }); });
}

// Divides rows x panels of work among threads.
struct Split {
  Index rows, panels, row_groups = 1, panel_groups = 1, workers = 1, pieces = 1;

  // Tasks that share rows each spend `repeated` panels' worth of time on preparing a row, and a
  // task spends `setup` rows' worth on each of its panels. A task has `least` rows or more.
  Split(Index threads, Index rows, Index panels, double repeated, double setup, Index least = 4)
      : rows(rows), panels(panels) {
    double best = -1;
    for (Index across = 1; across <= lesser(threads, panels); ++across) {
      const Index down = greater(1, lesser(threads / across, rows / least));
      const double own_rows = ceil_div(rows, down), own_panels = ceil_div(panels, across);
      const double time = (own_rows + setup) * own_panels + repeated * own_rows;
      if (best < 0 || time < best) best = time, row_groups = down, panel_groups = across;
    }
    workers = tasks();
  }

  // Cores are seldom equally fast. Where tasks can still average `least` rows, this makes several
  // for each worker, each shorter than the one before, so that none waits long for the last.
  Split balanced(Index least) const {
    Split finer = *this;
    if (workers > 1) finer.pieces = greater(1, lesser(6, rows / row_groups / greater(least, 8)));
    finer.row_groups *= finer.pieces;
    return finer;
  }

  Index tasks() const { return row_groups * panel_groups; }
  Index row_group(Index task) const { return task % row_groups; }
  bool is_first(Index task) const { return row_group(task) % pieces == 0; }  // of a worker's
  Index panel_group(Index task) const { return task / row_groups; }

  Range rows_of(Index task) const {
    const Range run = share(rows, row_group(task) / pieces, row_groups / pieces);
    const auto before = [&](Index left) {
      return run.last - run.size() * left * left / (pieces * pieces);
    };
    const Index left = pieces - row_group(task) % pieces;
    return {before(left), before(left - 1)};
  }
  Range panels_of(Index task) const { return share(panels, panel_group(task), panel_groups); }
};

// Carves up the workspace. A kernel takes all it needs first, and touches none of it unless it
// fits; otherwise it returns the size, which is how `dk_workspace_bytes` learns it.
class Arena {
 public:
  explicit Arena(const Host& host)
      : base_(reinterpret_cast<std::uintptr_t>(host.workspace)), size_(host.workspace_bytes) {}

  template <class T>
  T* take(Index count) {
    const Index bytes = count * Index(sizeof(T));
    T* taken = reinterpret_cast<T*>(base_ + used_);
    used_ += round_up(bytes, 64) + 64;  // the gap lets AddressSanitizer see an overrun
    if (fits()) ASAN_POISON_MEMORY_REGION(taken + count, round_up(bytes, 64) + 64 - bytes);
    return taken;
  }

  bool fits() const { return used_ <= size_; }
  Index used() const { return used_; }

  // One Scratch(arena, arguments...) for each task.
  template <class Scratch, class... Arguments>
  Scratch* take_each(Index tasks, const Arguments&... arguments) {
    Scratch* all = take<Scratch>(tasks);
    for (Index task = 0; task < tasks; ++task) {
      const Scratch scratch(*this, arguments...);
      if (fits()) std::memcpy(static_cast<void*>(all + task), &scratch, sizeof scratch);
    }
    return all;
  }

  // One for each worker, spread over all the rest of the workspace. So from call to call a worker
  // has about the same part, and does not wait for lines that another core's cache holds.
  template <class Scratch, class... Arguments>
  Scratch* take_apart(Index workers, const Arguments&... arguments) {
    Scratch* all = take<Scratch>(workers);
    const Index start = used_, spacing = (size_ - used_) / workers / 64 * 64;
    for (Index worker = 0; worker < workers; ++worker) {
      used_ = greater(used_, start + worker * spacing);
      const Scratch scratch(*this, arguments...);
      if (fits()) std::memcpy(static_cast<void*>(all + worker), &scratch, sizeof scratch);
    }
    return all;
  }

  ~Arena() { ASAN_UNPOISON_MEMORY_REGION(reinterpret_cast<void*>(base_), size_); }

 private:
  std::uintptr_t base_;
  Index size_, used_ = 0;
};

// Rows of scratch that are a multiple of 512 bytes apart would share a few cache sets.
constexpr Index scratch_stride(Index words) {
  const Index padded = round_up(words, kLanes);
  return padded % 128 == 0 ? padded + 16 : padded;
}

// The scratch of a task that needs only one array.
struct Floats {
  float* data;
  Floats(Arena& arena, Index count) : data(arena.take<float>(count)) {}
};

// A pixel's image and coordinates, stepped in row order.
struct Cursor {
  const Index* size;
  Index image, at[3];

  Cursor(const Index* size, Index pixel)
      : size(size),
        image(pixel / size[2] / size[1] / size[0]),
        at{pixel / size[2] / size[1] % size[0], pixel / size[2] % size[1], pixel % size[2]} {}

  void step() {
    for (int axis = 2; axis >= 0; --axis) {
      if (++at[axis] < size[axis]) return;
      at[axis] = 0;
    }
    ++image;
  }
};

inline Index pixels_of(const Grid& grid) {
  return grid.batch * grid.size[0] * grid.size[1] * grid.size[2];
}

}  // namespace
}  // namespace dk
