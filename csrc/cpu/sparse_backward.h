// The backward pass of a pointwise conv(relu(bn(x)), weight) in float32, at the active entries
// alone: where the ReLU is shut, an activation adds nothing to the weights' gradient and needs none
// of its own.
#pragma once

#include "backward_tasks.h"
#include "pointwise_forward.h"

namespace dk {
namespace {

// Both gradients of up to kLanes channels, from one read of each row that a channel's mask names.
// A row holds dy and then the channels' activations.
//   dweights[c, width] (+)= activations[pixels, c]^T x dy[pixels, width]
//   found = dy[p] . weights[c] for each channel c in turn, and each of its active pixels p
template <int Vectors>
DK_NOINLINE void multiply_active_backward(const float* rows, const Mask* masks, Index channels,
                                          const float* weights, const Product dweights,
                                          float* found, Prefetcher& prefetcher, Index fetched) {
  constexpr Mask kQueue = 128 * kLanes, kBatch = kLanes * kLanes, kLag = 8 * kLanes;
  alignas(64) float dots[kQueue];  // whose lanes are yet to be summed
  Mask head = 0, tail = 0;
  const auto sum_batch = [&]() DK_LAMBDA {
    store(found, lane_sums(reinterpret_cast<const Vec*>(dots + tail)));
    found += kLanes, tail = (tail + kBatch) % kQueue;
  };
  for (Index c = 0; c < channels; ++c) {
    prefetcher.fetch(fetched);
    Vec weight[Vectors], sums[Vectors] = {};
    DK_UNROLL
    for (int j = 0; j < Vectors; ++j) weight[j] = load(weights + (c * Vectors + j) * kLanes);
    for (Mask active = masks[c]; active; active &= active - 1) {
      const float* row = in_register(rows + lowest_bit(active) * (Vectors + 1) * kLanes);
      const Vec a = splat(row[Vectors * kLanes + c]);
      Vec dot[2];
      DK_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        const Vec dy = in_register(load(row + j * kLanes));
        sums[j] = in_register(multiply_add(a, dy, sums[j]));
        dot[j % 2] = j < 2 ? dy * weight[j] : multiply_add(dy, weight[j], dot[j % 2]);
      }
      store(dots + head, dot[0] + dot[1]);
      head = (head + kLanes) % kQueue;
    }
    join<Vectors>(dweights.data + c * dweights.stride, sums, dweights.add);
    // The latest dots are still being computed, and waiting for them would hold up what follows.
    while ((head - tail) % kQueue >= kBatch + kLag) sum_batch();
  }
  for (Mask left = ceil_div((head - tail) % kQueue, kBatch); left > 0; --left) sum_batch();
}

class SparseBackward {
  static constexpr Index kCachedFloats = 7056;  // of a chunk's rows, which must stay in L1

  struct Scratch {
    float *dy, *tile;

    Scratch(Arena& arena, Index width)
        : dy(arena.take<float>(kMaskBits * (width + kLanes))),
          tile(arena.take<float>(kMaskBits * kPanel)) {}
  };

 public:
  static Index run(const ConvBackwardCall& call) {
    Arena arena(call.host);
    SparseBackward conv(arena, call);
    if (!arena.fits()) return arena.used();
    conv.activation_.prepare();
    const Index vectors = conv.width_ / kLanes;
    conv.relay_.run(
        vectors, vectors, [&](Range panels, Range part) { conv.pack(panels, part); },
        [&](Job& job) { conv.convolve(job, conv.scratch_[job.worker]); },
        [&](Index task, Range panels, Range part) { conv.finish(task, panels, part); });
    return 0;
  }

 private:
  SparseBackward(Arena& arena, const ConvBackwardCall& call)
      : call_(call),
        inputs_(call.x.columns),
        outputs_(call.dy.partial.columns),
        width_(round_up(outputs_, kLanes)),
        height_(lesser(kMaskBits, kCachedFloats / (width_ + kLanes))),
        split_(Split(call.host.threads, pixels_of(call.grid), ceil_div(inputs_, kPanel), 0.15, 48)
                   .balanced(1536)),
        activation_(arena, call.norm, inputs_),
        packed_(arena.take<float>(round_up(inputs_, kLanes) * width_)),
        task_floats_(ceil_div(split_.panels, split_.panel_groups) * kPanel * width_),
        dweights_(arena.take<float>(split_.tasks() * task_floats_)),
        norm_backwards_(arena.take_each<NormBackward>(split_.tasks(), inputs_)),
        relay_(arena, split_),
        scratch_(arena.take_apart<Scratch>(split_.workers, width_)) {}

  float* dweights_of(Index task, Index input) const {
    return dweights_ + task * task_floats_ +
           (input - split_.panels_of(task).first * kPanel) * width_;
  }

  // [input][output], for some vectors of outputs
  void pack(Range panels, Range vectors) const {
    const Range columns = columns_of(panels, inputs_),
                some{vectors.first * kLanes, vectors.last * kLanes};
    pack_pointwise<FloatOperands>({call_.weight.data, inputs_, inputs_, call_.weight.dtype},
                                  outputs_, some, columns,
                                  packed_ + columns.first * width_ + some.first, width_);
  }

  // Sums what the tasks with this one's panels have found, for some vectors of outputs.
  void finish(Index task, Range panels, Range vectors) const {
    const Index group = task - split_.row_group(task);
    const Range columns = columns_of(panels, inputs_);
    if (task == group) {
      NormBackward::finish(norm_backwards_ + group, split_.row_groups, columns, split_.rows,
                           activation_, call_.sink);
    }
    typed(call_.dweight, call_.weight.dtype, [&](auto* dweight) {
      for_vectors(columns.first, columns.last, [&](Index c, int n) {
        for (Index o = vectors.first * kLanes; o < vectors.last * kLanes; o += kLanes) {
          Vec block[kLanes] = {};
          const float* from = dweights_of(group, c) + o;
          for (Index other = 0; other < split_.row_groups; ++other, from += task_floats_) {
            DK_UNROLL
            for (int i = 0; i < kLanes; ++i) block[i] += i < n ? load(from + i * width_) : Vec{};
          }
          transpose(block);
          for (Index i = 0; i < lesser(kLanes, outputs_ - o); ++i)
            store(dweight + (o + i) * inputs_ + c, block[i], n);
        }
      });
    });
  }

  // Puts kLanes channels' activations after each row of dy, and notes where they are not zero.
  template <class Count>
  DK_NOINLINE void activate(Range chunk, Index c, Count channels, Mask always, float* rows,
                            Mask* masks) const {
    const Index stride = call_.x.stride, pitch = width_ + kLanes;
    const float* x = static_cast<const float*>(call_.x.data) + chunk.first * stride + c;
    float* to = rows + width_;
    const Affine affine = activation_.at(c);
    Bits halves[2] = {};
    DK_UNROLL
    for (Index half = 0; half < 2; ++half) {
      Bits bit = Bits{} + 1;
      for (Index i = 32 * half, end = lesser(chunk.size(), i + 32); i < end; ++i, bit += bit) {
        const Vec value = relu(affine(load(x + i * stride, channels)));
        store(to + i * pitch, value);
        halves[half] = value != 0 ? halves[half] | bit : halves[half];
      }
    }
    for (int i = 0; i < kLanes; ++i) masks[i] = Mask{halves[1][i]} << 32 | halves[0][i] | always;
  }

  // Puts the active entries' gradients in their places in the tile's rows.
  static DK_NOINLINE void place(const float* found, const Mask* masks, Index rows, float* tile) {
    const float* next[kLanes];
    for (int i = 0; i < kLanes; ++i) next[i] = found, found += __builtin_popcountll(masks[i]);
    for (Index first = 0; first < rows; first += kLanes) {
      Vec block[kLanes];
      DK_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const auto active = std::uint16_t(masks[i] >> first);
        block[i] = expand(next[i], active);
        next[i] += __builtin_popcount(active);
      }
      transpose(block);
      DK_UNROLL
      for (int i = 0; i < kLanes; ++i) store(tile + (first + i) * kPanel, block[i]);
    }
  }

  void convolve(Job& job, const Scratch& scratch) {
    const Index task = job.task;
    const Range rows = split_.rows_of(task), &panels = job.panels;
    if (job.first == rows.first) norm_backwards_[task].clear();
    for (Range chunk = chunk_after(job.first, rows.last, height_); chunk.size() > 0;) {
      const Range next = chunk_after(chunk.last, rows.last, height_);
      typed(call_.dy.partial.data, call_.dy.partial.dtype, [&](auto* partial) {
        settle_rows<true>(partial, call_.dy, chunk, scratch.dy, width_ + kLanes);
      });
      const Mask always = unskippable(scratch.dy, chunk.size(), width_, width_ + kLanes);
      Index pixels[kMaskBits];
      for (Index i = 0; i < chunk.size(); ++i) pixels[i] = chunk.first + i;

      for (Index index = panels.first; index < panels.last; ++index) {
        const Panel panel(index, inputs_);
        Prefetcher prefetcher;
        prefetch_backward(prefetcher, call_, panels, index, chunk, next, next);
        const Index fetched = prefetcher.per_step(panel.last - panel.first);
        for_vectors(panel.first, panel.last, [&](Index c, auto channels) {
          Mask masks[kLanes];
          alignas(64) float found[kLanes * (kMaskBits + 1)];
          activate(chunk, c, channels, always, scratch.dy, masks);
          const Product dweights{dweights_of(task, c), width_, chunk.first > rows.first};
          with_vectors(width_, [&](auto vectors) {
            multiply_active_backward<vectors>(scratch.dy, masks, channels, packed_ + c * width_,
                                              dweights, found, prefetcher, fetched);
          });
          place(found, masks, chunk.size(), scratch.tile + (c - panel.first));
        });
        norm_backwards_[task].write({scratch.tile, kPanel, pixels, chunk.size(), panel.first},
                                    {panel.first, panel.last}, call_.x, activation_, call_.sink);
      }
      chunk = next;
      if (rows.last - chunk.first > height_) relay_.offer(job, chunk.first);
    }
  }

  const ConvBackwardCall& call_;
  const Index inputs_, outputs_, width_, height_;
  const Split split_;
  Activation activation_;
  float* packed_;
  const Index task_floats_;
  float* dweights_;  // [task][input][output]
  NormBackward* norm_backwards_;
  Relay relay_;
  Scratch* scratch_;
};

}  // namespace
}  // namespace dk
