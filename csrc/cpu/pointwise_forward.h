// A pointwise out = conv(relu(bn(x)), weight), and out's moments.
//
// A task packs a block of the weights, small enough to stay in L1, from where they lie, and passes
// a chunk of rows by it a strip at a time. So threads share nothing, and the weights arrive from
// memory while earlier ones are multiplied. Weights packed ahead of time are read in place.
#pragma once

#include "forward_tasks.h"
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
class PointwiseForward : public ForwardTasks<PointwiseForward<Operands, Sparse>> {
  using Base = ForwardTasks<PointwiseForward>;
  using Base::call_, Base::inputs_, Base::outputs_, Base::prepacked_;
  friend Base;
  using Element = typename Operands::Element;
  static constexpr Index kPack = Operands::kPack;
  static constexpr Index kChunk = 576, kStrip = Sparse ? 32 : 24, kWords = kMaskBits;
  static constexpr Index kLayout = 32 + Sparse;

  struct Scratch {
    float *block, *strip, *products;

    Scratch(Arena& arena, const PointwiseForward& conv)
        : block(arena.take<float>(conv.prepacked_ ? 0 : kWords * conv.width_)),
          strip(arena.take<float>(Sparse ? 0 : kStrip * kWords)),
          products(arena.take<float>(lesser(conv.split_.rows, kChunk) * conv.width_)) {}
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

  PointwiseForward(Arena&, const ConvCall& call, const Image*)
      : Base(call),
        width_(lesser(round_up(outputs_, kLanes), outputs_ > 192 ? 128 : 192)),
        depth_((width_ > 128 ? 48 : kWords) * kPack),
        words_(round_up(ceil_div(inputs_, kPack), kLanes)),
        share_(Sparse       ? outputs_
               : prepacked_ ? kPanel
                            : 32),
        weight_{call.weight.data, inputs_, inputs_, call.weight.dtype},
        split_(Split(call.host.threads, pixels_of(call.grid), ceil_div(outputs_, share_), 0.3,
                     prepacked_ ? 4 : 48, prepacked_ ? 1 : 4)
                   .balanced(256)) {}

  Range outputs_of(Index task) const {
    const Range own = split_.panels_of(task);
    return {own.first * share_, lesser(own.last * share_, outputs_)};
  }

  Index packed_floats() const { return words_ * round_up(outputs_, kLanes); }
  void pack_all() const { pack({0, outputs_}, {0, inputs_}, prepacked_, words_); }
  void pack_shared() const {}

  // Packs panels, each `words` deep. For Sparse, all outputs are one panel.
  void pack(Range outputs, Range inputs, float* to, Index words) const {
    for_panels(outputs, [&](Range some, Index width) {
      pack_pointwise<Operands>(weight_, outputs_, some, inputs,
                               to + (some.first - outputs.first) * words, width);
    });
  }

  template <class Body>
  DK_INLINE void for_panels(Range outputs, Body body) const {
    for (Index first = outputs.first; first < outputs.last; first += Sparse ? outputs_ : kPanel) {
      const Range some{first, Sparse ? outputs_ : lesser(first + kPanel, outputs.last)};
      body(some, round_up(some.size(), kLanes));
    }
  }

  // A step's weights for the panel of that width from the output `first`.
  const float* panel_of(const Step& step, Index first, Index width, const Scratch& scratch) const {
    if (prepacked_) return prepacked_ + first * words_ + step.inputs.first / kPack * width;
    return scratch.block + (first - step.outputs.first) * kWords;
  }

  // Lists one of `parts` of a step's weights.
  void fetch(const Step& step, Index part, Index parts, const Scratch& scratch,
             Prefetcher& prefetcher) const {
    if (!prepacked_) {
      const Range some = share(step.outputs.size(), part, parts);
      return prefetcher.add(
          weight_, {step.outputs.first + some.first, step.outputs.first + some.last}, step.inputs);
    }
    for_panels(step.outputs, [&](Range some, Index width) {
      float* panel = const_cast<float*>(panel_of(step, some.first, width, scratch));
      prefetcher.add({panel, width, width, kFloat32},
                     share(ceil_div(step.inputs.size(), kPack), part, parts), {0, width});
    });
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

  void convolve(Index task, bool, const Activation& activation, Scratch& scratch, Tally& tally) {
    const Step all{split_.rows_of(task), outputs_of(task), {0, inputs_}};
    Upcoming upcoming(call_.host, split_.is_first(task), all.strips() * ceil_div(inputs_, depth_));
    for (Step step = step_at(all.rows.first, all.outputs.first, 0, all); step.rows.size() > 0;) {
      const Step next = after(step, all);
      const bool last = step.inputs.last == inputs_;
      const Index width = round_up(step.outputs.size(), kLanes), strips = step.strips();
      if (!prepacked_) pack(step.outputs, step.inputs, scratch.block, kWords);
      // Only finite weights are packed ahead of time.
      const Mask always =
          Sparse && !prepacked_ ? unskippable(scratch.block, step.inputs.size(), width, width) : 0;
      for (Index index = 0; index < strips; ++index) {
        const Range strip = step.strip(index);
        const bool more = index + 1 < strips;
        const Step ahead{
            more ? step.strip(index + 1) : next.strip(0), {}, more ? step.inputs : next.inputs};
        Prefetcher prefetcher;
        if (last) prefetcher.add(call_.out, strip, step.outputs);
        if (!Sparse) prefetcher.add(call_.x, ahead.rows, ahead.inputs);
        if (next.rows.size() > 0) fetch(next, index, strips, scratch, prefetcher);
        upcoming.add_to(prefetcher);

        // Stock pools after a transition's sums, which halves their rounding error; so must we.
        const Product out{scratch.products + (strip.first - step.rows.first) * width, width,
                          step.inputs.first > 0, kPack == 1 && !call_.norm.mean.data ? 24 : kWords};
        if constexpr (Sparse)
          multiply_sparse(strip, step.inputs, {panel_of(step, 0, width, scratch), always}, out,
                          prefetcher, activation, ahead);
        else
          multiply_dense(strip, step, out, prefetcher, activation, scratch);
        if (!last) continue;
        Index pixels[kStrip];
        for (Index i = 0; i < strip.size(); ++i) pixels[i] = strip.first + i;
        tally.write({out.data, width, pixels, strip.size(), step.outputs.first}, step.outputs,
                    call_.out, call_.moments.mean != nullptr);
      }
      step = next;
    }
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

  void multiply_dense(Range rows, const Step& step, const Product& out, Prefetcher& prefetcher,
                      const Activation& activation, const Scratch& scratch) const {
    float* activated = scratch.strip;
    typed(call_.x.data, call_.x.dtype, [&](auto* x) {
      activation.apply_rows(x + rows.first * call_.x.stride, call_.x.stride, rows.size(),
                            step.inputs, reinterpret_cast<Element*>(activated), kWords * kPack);
    });
    for_panels(step.outputs, [&](Range some, Index width) {
      multiply<Operands>(
          rows.size(), width, ceil_div(step.inputs.size(), kPack), Strided{activated, kWords},
          panel_of(step, some.first, width, scratch),
          {out.data + (some.first - step.outputs.first), out.stride, out.add, out.block},
          prefetcher);
    });
  }

  const Index width_, depth_;  // of a block
  const Index words_;
  const Index share_;  // threads with few rows divide the outputs in such parts
  const Matrix weight_;
  const Split split_;
};

}  // namespace
}  // namespace dk
