// A pointwise out = conv(relu(bn(x)), weight) with few enough outputs that a block of the weights
// stays in L1, and out's moments.
//
// A task packs each block from where the weights lie, and passes a chunk of rows by it, a strip at
// a time. So threads share nothing, and the weights arrive while earlier ones are multiplied.
#pragma once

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
              if (i < rows) terms[t] = load(data + (o + i) * weight.stride + c + t * kLanes, count(t));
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

template <class Operands>
class BottleneckForward {
  using Element = typename Operands::Element;
  static constexpr Index kPack = Operands::kPack;
  // A word of two terms is seldom zero.
  static constexpr bool kSparse = kPack == 1;
  static constexpr Index kChunk = 576, kStrip = kSparse ? 32 : 24, kWords = kMaskBits;

  struct Scratch {
    float *block, *strip, *products;

    Scratch(Arena& arena, Index rows, Index width)
        : block(arena.take<float>(kWords * width)),
          strip(arena.take<float>(kSparse ? 0 : kStrip * kWords)),
          products(arena.take<float>(lesser(rows, kChunk) * width)) {}
  };

 public:
  static Index run(const ConvCall& call) {
    Arena arena(call.host);
    BottleneckForward conv(arena, call);
    if (!arena.fits()) return arena.used();
    conv.activation_.prepare();
    parallel(conv.split_.tasks(), conv.split_.workers,
             [&](Index task, Index worker) { conv.convolve(task, conv.scratch_[worker]); });
    if (call.moments.mean)
      Tally::finish(conv.tallies_, conv.split_.tasks(), {0, conv.outputs_}, call.moments);
    return 0;
  }

 private:
  BottleneckForward(Arena& arena, const ConvCall& call)
      : call_(call),
        inputs_(call.x.columns),
        outputs_(call.out.columns),
        width_(round_up(outputs_, kLanes)),
        depth_((width_ > 128 ? 48 : kWords) * kPack),
        weight_{call.weight.data, inputs_, inputs_, call.weight.dtype},
        split_(Split(call.host.threads, pixels_of(call.grid), 1, 0, 0).balanced(256)),
        activation_(arena, call.norm, inputs_),
        tallies_(arena.take_each<Tally>(split_.tasks(), outputs_)),
        scratch_(arena.take_each<Scratch>(split_.workers, split_.rows, width_)) {}

  Range block_from(Index c) const { return {c, lesser(c + depth_, inputs_)}; }

  void convolve(Index task, const Scratch& scratch) {
    const Range rows = split_.rows_of(task);
    for (Range chunk = chunk_after(rows.first, rows.last, kChunk); chunk.size() > 0;) {
      const Range next_chunk = chunk_after(chunk.last, rows.last, kChunk);
      const Index strips = ceil_div(chunk.size(), kStrip);
      for (Index c = 0; c < inputs_; c += depth_) {
        const Range columns = block_from(c);
        const bool last = columns.last == inputs_;
        const Range next_columns = block_from(last ? 0 : columns.last),
                    next_rows = last ? next_chunk : chunk;
        const Block block = pack(columns, scratch.block);
        for (Index index = 0; index < strips; ++index) {
          const Range strip = strip_of(chunk, index);
          Prefetcher prefetcher;
          if (last) prefetcher.add(call_.out, strip, {0, outputs_});
          const bool more = index + 1 < strips;
          const Range ahead = more ? strip_of(chunk, index + 1) : strip_of(next_rows, 0),
                      ahead_columns = more ? columns : next_columns;
          if (!kSparse) prefetcher.add(call_.x, ahead, ahead_columns);
          if (next_rows.size() > 0)
            prefetcher.add(weight_, share(outputs_, index, strips), next_columns);

          const Product out{scratch.products + (strip.first - chunk.first) * width_, width_, c > 0};
          multiply_strip(strip, columns, block, out, scratch, prefetcher, ahead.first * call_.x.stride + ahead_columns.first);
          if (!last) continue;
          Index pixels[kStrip];
          for (Index i = 0; i < strip.size(); ++i) pixels[i] = strip.first + i;
          tallies_[task].write({out.data, width_, pixels, strip.size(), 0}, {0, outputs_},
                               call_.out, call_.moments.mean != nullptr);
        }
      }
      chunk = next_chunk;
    }
  }

  static Range strip_of(Range chunk, Index index) {
    const Range own = share(chunk.size(), index, greater(1, ceil_div(chunk.size(), kStrip)));
    return {chunk.first + own.first, chunk.first + own.last};
  }

  Block pack(Range columns, float* to) const {
    if constexpr (kSparse) {
      pack_pointwise<Operands>(weight_, outputs_, {0, outputs_}, columns, to, width_);
      return {to, unskippable(to, columns.size(), width_, width_)};
    }
    for (Index index = 0; index * kPanel < outputs_; ++index) {
      const Panel panel(index, outputs_);
      pack_pointwise<Operands>(weight_, outputs_, {panel.first, panel.last}, columns,
                               to + panel.first * kWords, panel.width);
    }
    return {to, 0};
  }

  void multiply_strip(Range strip, Range columns, Block block, const Product& out,
                      const Scratch& scratch, Prefetcher& prefetcher, Index ahead) const {
    const Index stride = call_.x.stride;
    if constexpr (kSparse) {
      const float* x = static_cast<const float*>(call_.x.data) + strip.first * stride;
      with_vectors(width_, [&](auto vectors) {
        for_groups(columns.first, columns.last, [&](auto group) {
          multiply_active<vectors>(x, stride, strip.size(), group, activation_, block, out,
                                   prefetcher, static_cast<const float*>(call_.x.data) + ahead);
        });
      });
    } else {
      typed(call_.x.data, call_.x.dtype, [&](auto* x) {
        activation_.apply_rows(x + strip.first * stride, stride, strip.size(), columns,
                               reinterpret_cast<Element*>(scratch.strip), kWords * kPack);
      });
      for (Index index = 0; index * kPanel < outputs_; ++index) {
        const Panel panel(index, outputs_);
        multiply<Operands>(strip.size(), panel.width, ceil_div(columns.size(), kPack),
                           Strided{scratch.strip, kWords}, block.rows + panel.first * kWords,
                           {out.data + panel.first, out.stride, out.add}, prefetcher);
      }
    }
  }

  const ConvCall& call_;
  const Index inputs_, outputs_, width_, depth_;
  const Matrix weight_;
  const Split split_;
  Activation activation_;
  Tally* tallies_;
  Scratch* scratch_;
};

}  // namespace
}  // namespace dk
