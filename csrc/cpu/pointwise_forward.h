// A pointwise out = conv(relu(bn(x)), weight), and out's moments.
//
// A task packs a block of the weights, small enough to stay in L1, from where they lie, and passes
// a chunk of rows by it a strip at a time. So threads share nothing, and the weights arrive from
// memory while earlier ones are multiplied.
#pragma once

#include <utility>

#include "schemes.h"
#include "sparse.h"

namespace dk {
namespace {

// to[word * width + o] = the word of weight[o, columns] for the outputs `o`, with zeros around.
template <class Operands>
void pack_pointwise(const Matrix& weight, Index outputs, Range some, Range columns, float* to,
                    Index width) {
  constexpr Index kPack = Operands::kPack;
  typed(weight.data, weight.dtype, [&](const auto* data) {
    for (Index o = some.first; o < some.last; o += kLanes) {
      for (Index c = columns.first; c < columns.last; c += kPack * kLanes) {
        Vec block[kLanes];
        const auto read = [&](int rows, auto count) DK_LAMBDA {
          DK_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            Vec terms[kPack] = {};
            DK_UNROLL
            for (Index t = 0; t < kPack; ++t) {
              if (i < rows)
                terms[t] = load(data + (o + i) * weight.stride + c + t * kLanes, count(t));
            }
            block[i] = Operands::consecutive(terms);
          }
        };
        if (o + kLanes <= outputs && c + kPack * kLanes <= columns.last) {
          read(kLanes, [](Index) { return Full{}; });
        } else {
          read(int(lesser(kLanes, outputs - o)), [&](Index t) {
            return int(greater(0, lesser(kLanes, columns.last - c - t * kLanes)));
          });
        }
        transpose(block);
        float* first = to + (c - columns.first) / kPack * width + (o - some.first);
        DK_UNROLL
        for (int i = 0; i < kLanes; ++i) store(first + i * width, block[i]);
      }
    }
  });
}

// `Sparse` skips the inactive terms, and needs a call that `suits_sparse`.
template <class Operands, bool Sparse = false>
class PointwiseForward {
  using Element = typename Operands::Element;
  static constexpr Index kPack = Operands::kPack;
  static constexpr Index kChunk = 576, kStrip = Sparse ? 32 : 24, kWords = kMaskBits;
  static constexpr Index kShare = 32;  // threads with few rows divide the outputs in such parts

  struct Scratch {
    Activation activation;
    float *block, *strip, *products;
    bool prepared = false;

    Scratch(Arena& arena, const ConvCall& call, Index rows, Index width)
        : activation(arena, call.norm, call.x.columns),
          block(arena.take<float>(kWords * width)),
          strip(arena.take<float>(Sparse ? 0 : kStrip * kWords)),
          products(arena.take<float>(lesser(rows, kChunk) * width)) {}
  };

  // Some rows, and the block of weights that they pass by.
  struct Step {
    Range rows, outputs, inputs;

    Index strips() const { return ceil_div(rows.size(), kStrip); }
    Range strip(Index index) const {
      const Range own = share(rows.size(), index, greater(1, strips()));
      return {rows.first + own.first, rows.first + own.last};
    }
  };

 public:
  static Index run(const ConvCall& call) {
    Arena arena(call.host);
    PointwiseForward conv(arena, call);
    if (!arena.fits()) return arena.used();
    const Split& split = conv.split_;
    parallel(split.tasks(), split.workers,
             [&](Index task, Index worker) { conv.convolve(task, conv.scratch_[worker]); });
    for (Index task = 0; call.moments.mean && task < split.tasks(); task += split.row_groups)
      Tally::finish(conv.tallies_ + task, split.row_groups, conv.outputs_of(task), call.moments);
    return 0;
  }

 private:
  PointwiseForward(Arena& arena, const ConvCall& call)
      : call_(call),
        inputs_(call.x.columns),
        outputs_(call.out.columns),
        width_(lesser(round_up(outputs_, kLanes), outputs_ > 192 ? 128 : 192)),
        depth_((width_ > 128 ? 48 : kWords) * kPack),
        weight_{call.weight.data, inputs_, inputs_, call.weight.dtype},
        split_(Split(call.host.threads, pixels_of(call.grid),
                     Sparse ? 1 : ceil_div(outputs_, kShare), 0.3, 48)
                   .balanced(256)),
        tallies_(arena.take_each<Tally>(split_.tasks(), outputs_)),
        scratch_(arena.take_apart<Scratch>(split_.workers, call, split_.rows, width_)) {}

  Range outputs_of(Index task) const {
    const Range own = split_.panels_of(task);
    return {own.first * kShare, Sparse ? outputs_ : lesser(own.last * kShare, outputs_)};
  }

  // The step from these, within a task's rows and outputs. After the last, it has no rows.
  Step step_at(Index row, Index output, Index input, const Step& all) const {
    return {chunk_after(row, all.rows.last, kChunk),
            {output, lesser(output + width_, all.outputs.last)},
            {input, lesser(input + depth_, inputs_)}};
  }

  Step after(const Step& step, const Step& all) const {
    if (step.inputs.last < inputs_)
      return step_at(step.rows.first, step.outputs.first, step.inputs.last, all);
    if (step.outputs.last < all.outputs.last)
      return step_at(step.rows.first, step.outputs.last, 0, all);
    return step_at(step.rows.last, all.outputs.first, 0, all);
  }

  void convolve(Index task, Scratch& scratch) {
    if (!std::exchange(scratch.prepared, true)) scratch.activation.prepare();
    if (call_.moments.mean) tallies_[task].clear(outputs_of(task));
    const Step all{split_.rows_of(task), outputs_of(task), {0, inputs_}};
    Upcoming upcoming(call_.host, split_.is_first(task), all.strips() * ceil_div(inputs_, depth_));
    for (Step step = step_at(all.rows.first, all.outputs.first, 0, all); step.rows.size() > 0;) {
      const Step next = after(step, all);
      const bool last = step.inputs.last == inputs_;
      const Index width = round_up(step.outputs.size(), kLanes), strips = step.strips();
      const Block block = pack(step, scratch.block);
      for (Index index = 0; index < strips; ++index) {
        const Range strip = step.strip(index);
        const bool more = index + 1 < strips;
        const Step ahead{
            more ? step.strip(index + 1) : next.strip(0), {}, more ? step.inputs : next.inputs};
        Prefetcher prefetcher;
        if (last) prefetcher.add(call_.out, strip, step.outputs);
        if (!Sparse) prefetcher.add(call_.x, ahead.rows, ahead.inputs);
        if (next.rows.size() > 0) {
          const Range some = share(next.outputs.size(), index, strips);
          prefetcher.add(weight_, {next.outputs.first + some.first, next.outputs.first + some.last},
                         next.inputs);
        }
        upcoming.add_to(prefetcher);

        // Stock pools after a transition's sums, which halves their rounding error; so must we.
        const Product out{scratch.products + (strip.first - step.rows.first) * width, width,
                          step.inputs.first > 0, kPack == 1 && !call_.norm.mean.data ? 24 : kWords};
        if constexpr (Sparse)
          multiply_sparse(strip, step.inputs, block, out, prefetcher, scratch.activation, ahead);
        else
          multiply_dense(strip, step, block, out, prefetcher, scratch);
        if (!last) continue;
        Index pixels[kStrip];
        for (Index i = 0; i < strip.size(); ++i) pixels[i] = strip.first + i;
        tallies_[task].write({out.data, width, pixels, strip.size(), step.outputs.first},
                             step.outputs, call_.out, call_.moments.mean != nullptr);
      }
      step = next;
    }
  }

  Block pack(const Step& step, float* to) const {
    if constexpr (Sparse) {
      pack_pointwise<Operands>(weight_, outputs_, step.outputs, step.inputs, to, width_);
      return {to, unskippable(to, step.inputs.size(), width_, width_)};
    }
    for (Index first = step.outputs.first; first < step.outputs.last; first += kPanel) {
      const Range some{first, lesser(first + kPanel, step.outputs.last)};
      pack_pointwise<Operands>(weight_, outputs_, some, step.inputs,
                               to + (first - step.outputs.first) * kWords,
                               round_up(some.size(), kLanes));
    }
    return {to, 0};
  }

  void multiply_sparse(Range rows, Range inputs, Block block, const Product& out,
                       Prefetcher& prefetcher, const Activation& activation,
                       const Step& ahead) const {
    const float* x = static_cast<const float*>(call_.x.data);
    const Index stride = call_.x.stride;
    const std::uintptr_t next = reinterpret_cast<std::uintptr_t>(x) +
                                (ahead.rows.first * stride + ahead.inputs.first) * sizeof *x;
    with_vectors(width_, [&](auto vectors) {
      for_groups(inputs.first, inputs.last, [&](auto group) {
        multiply_active<vectors>(x + rows.first * stride, stride, rows.size(), group, activation,
                                 block, out, prefetcher, next);
      });
    });
  }

  void multiply_dense(Range rows, const Step& step, Block block, const Product& out,
                      Prefetcher& prefetcher, const Scratch& scratch) const {
    float* activated = scratch.strip;
    typed(call_.x.data, call_.x.dtype, [&](auto* x) {
      scratch.activation.apply_rows(x + rows.first * call_.x.stride, call_.x.stride, rows.size(),
                                    step.inputs, reinterpret_cast<Element*>(activated),
                                    kWords * kPack);
    });
    for (Index at = 0; at < out.stride; at += kPanel) {
      multiply<Operands>(rows.size(), lesser(kPanel, out.stride - at),
                         ceil_div(step.inputs.size(), kPack), Strided{activated, kWords},
                         block.rows + at * kWords, {out.data + at, out.stride, out.add, out.block},
                         prefetcher);
    }
  }

  const ConvCall& call_;
  const Index inputs_, outputs_, width_, depth_;  // the last two of a block
  const Matrix weight_;
  const Split split_;
  Tally* tallies_;
  Scratch* scratch_;
};

}  // namespace
}  // namespace dk
