// out = conv(relu(bn(x)), weight), and out's moments.
//
// A task walks its rows in chunks: it activates the rows that the chunk reads, multiplies them by
// each panel of packed weights, and stores the result while it is still in the cache.
#pragma once

#include "forward_tasks.h"
#include "im2col.h"
#include "schemes.h"

namespace dk {
namespace {

template <class Scheme>
class ConvForward : public ForwardTasks<ConvForward<Scheme>> {
  using Base = ForwardTasks<ConvForward>;
  using Base::call_, Base::inputs_, Base::outputs_, Base::prepacked_, Base::spread_;
  friend Base;
  using Operands = typename Scheme::Operands;
  using Element = typename Operands::Element;
  using Staged = typename Scheme::Staged;
  static constexpr bool kDirect = Scheme::kPositions == 1;
  static constexpr Index kPositions = Scheme::kPositions, kChunk = Scheme::kChunk,
                         kPack = Operands::kPack;
  static constexpr Index kLayout = kPositions;
  static constexpr Index kStagedPack = sizeof(float) / sizeof(Staged);
  // Winograd transforms this many channels at a time.
  static constexpr Index kBlock = 128, kBlockStride = scratch_stride(kBlock / kPack);
  static constexpr Index kPitch = kChunk * kBlockStride + 16;

  // Up to this many floats, each worker packs the weights for itself: that is quicker than waiting
  // for the others and then reading their caches.
  static constexpr Index kMostPrivate = 1 << 17;

  struct Scratch {
    Ring ring;
    Patches<Staged> patches;
    const float** table;
    Index *places, *pixels;
    float *transformed, *products, *tile, *packed;

    Scratch(Arena& arena, const ConvForward& conv)
        : ring(arena, conv.scheme_.ring_rows(),
               ceil_div(conv.inputs_ + (conv.image_ ? Patches<Staged>::kSpill : 0), kStagedPack)),
          patches(arena, conv.image_, conv.call_.grid),
          table(arena.take<const float*>(conv.scheme_.segments * kChunk * Scheme::kPatch)),
          places(arena.take<Index>(kChunk * Scheme::kPixels)),
          pixels(arena.take<Index>(kChunk * Scheme::kPixels + 1)),
          transformed(arena.take<float>(kDirect ? 0 : kPositions * kPitch)),
          products(arena.take<float>(kDirect ? kChunk * conv.padded_
                                             : kPositions * conv.product_pitch())),
          tile(arena.take<float>(kDirect ? 0 : (Scheme::kPixels * kChunk + 1) * conv.padded_)),
          packed(conv.private_ ? arena.take<float>(conv.packed_floats()) : conv.packed_) {}
  };

  ConvForward(Arena& arena, const ConvCall& call, const Image* image)
      : Base(call),
        image_(image),
        scheme_(call.grid, call.weight),
        padded_(round_up(outputs_, kLanes)),
        words_(ceil_div(inputs_, kPack)),
        split_(Split(call.host.threads, scheme_.items, ceil_div(outputs_, kPanel), 0.15,
                     prepacked_ ? 4 : 48, prepacked_ ? 1 : 4)
                   .balanced(scheme_.worth_a_task(192))),
        private_(!prepacked_ && split_.panel_groups == 1 && packed_floats() <= kMostPrivate),
        packed_(prepacked_ ? prepacked_ : arena.take<float>(private_ ? 0 : packed_floats())) {}

  Range outputs_of(Index task) const { return columns_of(split_.panels_of(task), outputs_); }
  Index product_pitch() const { return kChunk * padded_ + 16; }

  // The gap keeps the positions, which are written together, in different cache sets.
  Index position_floats(Index width) const { return scheme_.segments * words_ * width + kLanes; }
  Index packed_floats() const {
    return kPositions * (scheme_.segments * words_ * padded_ + ceil_div(padded_, kPanel) * kLanes);
  }

  // [position][segment][word][column]
  float* panel_in(float* packed, const Panel& panel) const {
    return packed + panel.first / kPanel * kPositions * position_floats(kPanel);
  }

  bool is_shared() const { return !prepacked_ && !private_ && split_.row_groups > 1; }
  void pack_all() const { pack(packed_, {0, split_.panels}); }

  void pack_shared() const {
    if (!is_shared()) return;
    parallel(split_.tasks(), [&](Index task) {
      pack(packed_, split_.panels_of(task), split_.row_group(task), split_.row_groups);
    });
  }

  // Packs one of `parts` of the inputs.
  void pack(float* packed, Range panels, Index part = 0, Index parts = 1) const {
    const Range blocks = share(ceil_div(inputs_, kLanes), part, parts);
    typed(call_.weight.data, call_.weight.dtype, [&](auto* weight) {
      for (Index index = panels.first; index < panels.last; ++index) {
        const Panel panel(index, outputs_);
        for (Index o = panel.first; o < panel.last; o += kLanes) {
          for (Index block = blocks.first; block < blocks.last; ++block)
            pack_block(weight, panel_in(packed, panel), panel, o, block * kLanes);
        }
      }
    });
  }

  // Packs kLanes outputs from `o` and kLanes inputs from `c`.
  template <class T>
  void pack_block(const T* weight, float* packed, const Panel& panel, Index o, Index c) const {
    const Index taps = scheme_.taps, segments = scheme_.segments, words = words_,
                width = panel.width, pitch = position_floats(width);
    const int rows = int(lesser(kLanes, outputs_ - o)), channels = int(lesser(kLanes, inputs_ - c));
    const bool last = call_.weight.channels_last;
    Vec block[27 * kLanes];
    for (Index t = 0; t < taps; ++t) {
      const Index at = last ? t * inputs_ + c : c * taps + t * kLanes;
      const Index count =
          last ? channels : greater(0, lesser(kLanes, channels * taps - t * kLanes));
      load_transposed(weight + o * inputs_ * taps + (count ? at : 0), inputs_ * taps, rows,
                      int(count), block + t * kLanes);
    }
    const Index channel_step = last ? 1 : taps, tap_step = last ? kLanes : 1;
    float* to = packed + c / kPack * width + (o - panel.first);
    for (Index segment = 0; segment < segments; ++segment) {
      for (Index word = 0; word < ceil_div(channels, kPack); ++word) {
        const Vec* from =
            block + word * kPack * channel_step + segment * Scheme::kSegmentTaps * tap_step;
        Vec g[Scheme::kSegmentTaps], u[kPack][kPositions];
        DK_UNROLL
        for (Index i = 0; i < kPack; ++i) {
          for (Index t = 0; t < Scheme::kSegmentTaps; ++t)
            g[t] = from[t * tap_step + i * channel_step];
          Scheme::transform_weight(g, u[i]);
        }
        DK_UNROLL
        for (Index p = 0; p < kPositions; ++p) {
          const Vec terms[] = {u[0][p], u[kPack - 1][p]};
          store(to + p * pitch + (segment * words + word) * width, Operands::word(terms));
        }
      }
    }
  }

  void activate(const Activation& activation, Scratch& scratch, Range rows) const {
    Ring& ring = scratch.ring;
    ring.cover(rows, [&](Range pixels, float* row) {
      auto* to = reinterpret_cast<Staged*>(row);
      if (image_) return scratch.patches.write(pixels, to, ring.stride() * kStagedPack);
      typed(call_.x.data, call_.x.dtype, [&](auto* x) {
        activation.apply_rows(x + pixels.first * call_.x.stride, call_.x.stride, pixels.size(),
                              {0, inputs_}, to, ring.stride() * kStagedPack);
      });
    });
  }

  void convolve(Index task, bool first, const Activation& activation, Scratch& scratch,
                Tally& tally) {
    if (private_ ? first : !prepacked_ && !is_shared())
      pack(scratch.packed, split_.panels_of(task));
    scratch.ring.clear();
    scratch.patches.clear();
    const Range items = split_.rows_of(task), panels = split_.panels_of(task),
                columns = outputs_of(task);
    const Index width = round_up(columns.size(), kLanes), segments = scheme_.segments;
    Upcoming upcoming(call_.host, split_.is_first(task), ceil_div(items.size(), kChunk));
    for (Range chunk = chunk_after(items.first, items.last, kChunk); chunk.size() > 0;) {
      const Range next = chunk_after(chunk.last, items.last, kChunk), read = scheme_.read(chunk);
      activate(activation, scratch, read);
      scheme_.locate(chunk, scratch.ring, scratch.table, scratch.places);
      Prefetcher prefetcher;
      prefetcher.add(call_.out, scheme_.written(chunk), columns);
      if (next.size() > 0)
        prefetcher.add(call_.x, {read.last, scheme_.read(next).last}, {0, inputs_});
      upcoming.add_to(prefetcher);

      Tile tile{scratch.products, width, scratch.places, chunk.size(), columns.first};
      if constexpr (kDirect) {
        for (Index index = panels.first; index < panels.last; ++index) {
          const Panel panel(index, outputs_);
          const Gathered rows{scratch.table, kChunk, segments};
          float* products = scratch.products + (panel.first - columns.first);
          // One long sum over all taps would round more than stock's does in float32.
          const bool by_tap = kPack == 1 && segments * words_ > 160;
          for (Index tap = 0; tap < (by_tap ? segments : 1); ++tap) {
            multiply<Operands>(chunk.size(), panel.width, words_, by_tap ? rows.segment(tap) : rows,
                               panel_in(scratch.packed, panel) + tap * words_ * panel.width,
                               {products, width, tap > 0}, prefetcher);
          }
        }
      } else {
        for (Index segment = 0; segment < segments; ++segment) {
          for (Index c = 0; c < inputs_; c += kBlock)
            multiply_block(scratch, chunk.size(), segment, c, panels, width, prefetcher);
        }
        tile.data = scratch.tile, tile.pixels = scratch.pixels;
        tile.rows = Scheme::collect(scratch.products, product_pitch(), chunk.size(), width,
                                    scratch.places, scratch.tile, scratch.pixels);
        if (Scheme::kSpreads && !is_finite(tile.data, 1, tile.rows * width, 0))
          __atomic_store_n(&spread_, true, __ATOMIC_RELAXED);
      }
      tally.write(tile, columns, call_.out, call_.moments.mean != nullptr);
      chunk = next;
    }
  }

  // Winograd's products for one segment and the block of channels from `c`. The wider transform
  // magnifies their rounding, so its sums are shorter.
  void multiply_block(const Scratch& scratch, Index count, Index segment, Index c, Range panels,
                      Index width, Prefetcher& prefetcher) const {
    const Index channels = lesser(kBlock, inputs_ - c);
    for (Index i = 0; i < count; ++i) {
      Scheme::transform_rows(scratch.table + (segment * kChunk + i) * Scheme::kPatch, c, channels,
                             reinterpret_cast<Element*>(scratch.transformed + i * kBlockStride),
                             kPitch * kPack);
    }
    for (Index index = panels.first; index < panels.last; ++index) {
      const Panel panel(index, outputs_);
      for (Index p = 0; p < kPositions; ++p) {
        float* products = scratch.products + p * product_pitch() + (index - panels.first) * kPanel;
        multiply<Operands>(
            count, panel.width, ceil_div(channels, kPack),
            Strided{scratch.transformed + p * kPitch, kBlockStride},
            panel_in(scratch.packed, panel) + p * position_floats(panel.width) +
                (segment * words_ + c / kPack) * panel.width,
            {products, width, segment > 0 || c > 0, Scheme::kPixels > 4 ? kBlock / 2 : kBlock},
            prefetcher);
      }
    }
  }

  const Image* image_;  // if given, its windows are the rows of x
  const Scheme scheme_;
  const Index padded_, words_;
  const Split split_;
  const bool private_;
  float* packed_;
};

}  // namespace
}  // namespace dk
