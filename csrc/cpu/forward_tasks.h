// What the two forward convolutions share: a call's purposes, and how threads take its tasks.
#pragma once

#include <utility>

#include "norm.h"

namespace dk {
namespace {

// What a run returns if its scheme may have spread an infinity or a NaN.
constexpr Index kSpread = -1;

// `Conv` says how the work is split, and does one task of it.
template <class Conv>
class ForwardTasks {
 public:
  static Index run(const ConvCall& call, const Image* image) {
    Arena arena(call.host);
    Conv conv(arena, call, image);
    const Split& split = conv.split_;
    if (call.purpose == kCountBusiest) return busiest(conv);
    if (call.purpose == kMeasurePacked) {
      const Index floats = Activation::floats(call.x.columns) + conv.packed_floats();
      return round_up(floats * sizeof(float), 64) + Conv::kLayout;
    }
    if (call.purpose == kPack) {
      Activation(arena, call.norm, call.x.columns, call.packed.data).prepare();
      conv.pack_all();
      return 0;
    }
    Tally* tallies = arena.take_each<Tally>(split.tasks(), call.out.columns);
    Worker* workers = arena.take_apart<Worker>(split.workers, call, conv);
    if (!arena.fits()) return arena.used();

    conv.pack_shared();
    parallel(split.tasks(), split.workers, [&](Index task, Index index) {
      Worker& worker = workers[index];
      const bool first = !std::exchange(worker.started, true);
      if (first && !call.packed.data) worker.activation.prepare();
      if (call.moments.mean) tallies[task].clear(conv.outputs_of(task));
      conv.convolve(task, first, worker.activation, worker.scratch, tallies[task]);
    });
    for (Index task = 0; call.moments.mean && task < split.tasks(); task += split.row_groups)
      Tally::finish(tallies + task, split.row_groups, conv.outputs_of(task), call.moments);
    return conv.spread_ ? kSpread : 0;
  }

 protected:
  explicit ForwardTasks(const ConvCall& call)
      : call_(call),
        inputs_(call.x.columns),
        outputs_(call.out.columns),
        prepacked_(call.packed.data ? call.packed.data + Activation::floats(inputs_) : nullptr) {}

  const ConvCall& call_;
  const Index inputs_, outputs_;
  float* const prepacked_;  // the weights, if they were packed ahead of time
  bool spread_ = false;

 private:
  struct Worker {
    Activation activation;
    typename Conv::Scratch scratch;
    bool started = false;

    Worker(Arena& arena, const ConvCall& call, const Conv& conv)
        : activation(arena, call.norm, call.x.columns, call.packed.data), scratch(arena, conv) {}
  };

  // Before any worker takes over another's tasks.
  static Index busiest(const Conv& conv) {
    const Split& split = conv.split_;
    Index most = 0;
    for (Index worker = 0; worker < split.workers; ++worker) {
      const Range tasks = share(split.tasks(), worker, split.workers);
      Index own = 0;
      for (Index task = tasks.first; task < tasks.last; ++task)
        own += split.rows_of(task).size() * conv.outputs_of(task).size();
      most = greater(most, own);
    }
    return 1'000'000 * most / (split.rows * conv.outputs_);
  }
};

}  // namespace
}  // namespace dk
