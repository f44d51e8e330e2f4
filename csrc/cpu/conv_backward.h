// The backward pass of conv(relu(bn(x)), weight), in one pass over x.
//
// The activations' gradient is a convolution of dy with the mirrored weights. Its left operand D
// holds, for each item, the neighbouring rows of dy side by side. The same D gives the weights'
// gradient, as D^T times the activations, so only the narrow dy is ever read with a halo.
#pragma once

#include "backward_tasks.h"
#include "norm.h"
#include "im2col.h"
#include "schemes.h"

namespace dk {
namespace {

template <class Scheme>
class ConvBackward {
  using Operands = typename Scheme::Operands;
  using Element = typename Operands::Element;
  using Packed = typename Format<Element>::Packed;
  using Staged = typename Scheme::Staged;
  static constexpr bool kDirect = Scheme::kPositions == 1;
  static constexpr Index kPositions = Scheme::kPositions, kChunk = Scheme::kChunk,
                         kPack = Operands::kPack;
  static constexpr Index kStagedPack = sizeof(float) / sizeof(Staged);
  // Items whose pixels are collected at a time, so that they are still in L1 when they are written.
  static constexpr Index kCollected = kDirect ? kChunk : 32 / Scheme::kPixels;
  static constexpr Index kPitch = kChunk * kPanel + 16;

  struct Scratch {
    Ring ring;
    Patches<Element> patches;
    const float** table;
    Index *places, *pixels;
    float *by_term, *by_item;  // D, with its words running along rows, and along columns
    float *panel, *tile;
    Element* windows;

    Scratch(Arena& arena, const ConvBackward& conv)
        : ring(arena, conv.scheme_.ring_rows(), round_up(conv.outputs_, kLanes) / kStagedPack),
          patches(arena, conv.image_, conv.call_.grid),
          table(arena.take<const float*>(conv.scheme_.segments * kChunk * Scheme::kPatch)),
          places(arena.take<Index>(kChunk * Scheme::kPixels)),
          pixels(arena.take<Index>(kChunk * Scheme::kPixels + 1)),
          by_term(arena.take<float>(kPositions * conv.pitch())),
          by_item(kPack == 1 ? by_term : arena.take<float>(kPositions * conv.item_pitch())),
          panel(arena.take<float>(kPositions * kPitch)),
          tile(arena.take<float>(kDirect ? 0 : (kCollected * Scheme::kPixels + 1) * kPanel)),
          windows(arena.take<Element>(conv.image_ ? kChunk * conv.patch_stride() : 0)) {}
  };

 public:
  static Index run(const ConvBackwardCall& call, const Image* image) {
    Arena arena(call.host);
    ConvBackward conv(arena, call, image);
    if (!arena.fits()) return arena.used();
    conv.compute();
    return 0;
  }

 private:
  ConvBackward(Arena& arena, const ConvBackwardCall& call, const Image* image)
      : call_(call),
        image_(image),
        scheme_(call.grid, call.weight),
        inputs_(call.x.columns),
        outputs_(call.dy.partial.columns),
        terms_(scheme_.segments * outputs_),
        words_(ceil_div(terms_, kPack)),
        // A segment's last vector may spill into the next, or into this padding.
        term_stride_(
            scratch_stride(ceil_div(terms_ - outputs_ + round_up(outputs_, kLanes), kPack))),
        item_stride_(kPack == 1 ? term_stride_ : scratch_stride(terms_)),
        split_(Split(call.host.threads, scheme_.items, ceil_div(inputs_, kPanel), 0.15, 48)
                   .balanced(scheme_.worth_a_task(1536))),
        activation_(arena, call.norm, inputs_),
        packed_(arena.take<float>(kPositions * words_ * round_up(inputs_, kLanes))),
        task_floats_(call.dweight ? ceil_div(split_.panels, split_.panel_groups) * panel_floats()
                                  : 0),
        dweights_(arena.take<float>(split_.tasks() * task_floats_)),
        norm_backwards_(arena.take_each<NormBackward>(split_.tasks(), inputs_)),
        relay_(arena, split_),
        scratch_(arena.take_apart<Scratch>(split_.workers, *this)) {}

  Index pitch() const { return kChunk * term_stride_ + 16; }
  Index item_pitch() const { return kChunk / kPack * item_stride_ + 16; }
  Index patch_stride() const { return scratch_stride(inputs_ + Patches<Element>::kSpill); }
  Index panel_floats() const { return kPositions * terms_ * kPanel; }

  // [position][word][column]
  float* packed(const Panel& panel) const { return packed_ + panel.first * kPositions * words_; }

  // Where the weight is for an output, an input, and a tap as dy's neighbours are numbered.
  Index weight_index(Index o, Index c, Index tap) const {
    const Index taps = scheme_.taps, mirrored = taps - 1 - tap;
    return o * inputs_ * taps +
           (call_.weight.channels_last ? mirrored * inputs_ + c : c * taps + mirrored);
  }
  Index input_step() const { return call_.weight.channels_last ? 1 : scheme_.taps; }

  void compute() {
    activation_.prepare();
    relay_.run(
        words_, terms_, [&](Range panels, Range words) { pack(panels, words); },
        [&](Job& job) { convolve(job, scratch_[job.worker]); },
        [&](Index task, Range panels, Range terms) { finish(task, panels, terms); });
  }

  float* dweights_of(Index task, Index panel) const {
    return dweights_ + task * task_floats_ +
           (panel - split_.panels_of(task).first) * panel_floats();
  }

  void pack(Range panels, Range words) const {
    if (image_) return;
    typed(call_.weight.data, call_.weight.dtype, [&](auto* weight) {
      for (Index word = words.first; word < words.last; ++word) {
        Index segment[kPack], o[kPack];
        for (Index i = 0; i < kPack; ++i)
          segment[i] = (word * kPack + i) / outputs_, o[i] = (word * kPack + i) % outputs_;
        for (Index index = panels.first; index < panels.last; ++index) {
          const Panel panel(index, inputs_);
          for_vectors(panel.first, panel.last, [&](Index c, int n) DK_LAMBDA {
            Vec g[Scheme::kSegmentTaps], u[kPack][kPositions] = {};
            for (Index i = 0; i < kPack && segment[i] < scheme_.segments; ++i) {
              for (Index t = 0; t < Scheme::kSegmentTaps; ++t) {
                g[t] = gather(weight + weight_index(o[i], c, segment[i] * Scheme::kSegmentTaps + t),
                              input_step(), n);
              }
              Scheme::transform_weight(g, u[i]);
            }
            for (Index p = 0; p < kPositions; ++p) {
              const Vec terms[] = {u[0][p], u[kPack - 1][p]};
              store(packed(panel) + (p * words_ + word) * panel.width + (c - panel.first),
                    Operands::word(terms));
            }
          });
        }
      }
    });
  }

  // Sums what the tasks with this one's panels have found, for some terms.
  void finish(Index task, Range panels, Range terms) const {
    const Index group = task - split_.row_group(task);
    if (task == group) {
      NormBackward::finish(norm_backwards_ + group, split_.row_groups, columns_of(panels, inputs_),
                           scheme_.pixels, activation_, call_.sink);
    }
    if (!call_.dweight) return;
    typed(call_.dweight, call_.weight.dtype, [&](auto* dweight) {
      for (Index term = terms.first; term < terms.last; ++term) {
        const Index segment = term / outputs_, o = term % outputs_;
        for (Index index = panels.first; index < panels.last; ++index) {
          const Panel panel(index, inputs_);
          for_vectors(panel.first, panel.last, [&](Index c, int n) DK_LAMBDA {
            const float* from = dweights_of(group, index) + term * panel.width + (c - panel.first);
            Vec u[kPositions] = {}, g[Scheme::kSegmentTaps];
            for (Index other = 0; other < split_.row_groups; ++other, from += task_floats_) {
              for (Index p = 0; p < kPositions; ++p) u[p] += load(from + p * terms_ * panel.width);
            }
            Scheme::restore_weight(u, g);
            for (Index t = 0; t < Scheme::kSegmentTaps; ++t) {
              scatter(dweight + weight_index(o, c, segment * Scheme::kSegmentTaps + t),
                      input_step(), g[t], n);
            }
          });
        }
      }
    });
  }

  // Builds D for the chunk.
  DK_NOINLINE void spread(Scratch& scratch, Range chunk) const {
    const Index count = chunk.size(), stride = term_stride_ * kPack, outputs = outputs_,
                segments = scheme_.segments;
    const bool pointwise = scheme_.taps == 1;
    Element* const rows = reinterpret_cast<Element*>(scratch.by_term);
    typed(call_.dy.partial.data, call_.dy.partial.dtype, [&](auto* partial) {
      if (pointwise) return settle_rows<true>(partial, call_.dy, chunk, rows, stride);
      scratch.ring.cover(scheme_.read(chunk), [&](Range pixels, float* row) {
        settle_rows<true>(partial, call_.dy, pixels, reinterpret_cast<Staged*>(row),
                          scratch.ring.stride() * kStagedPack);
      });
    });
    scheme_.locate(chunk, scratch.ring, pointwise ? nullptr : scratch.table, scratch.places);
    for (Index segment = 0; !pointwise && segment < segments; ++segment) {
      const float* const* table = scratch.table + segment * kChunk * Scheme::kPatch;
      Element* to = rows + segment * outputs;
      if constexpr (kDirect) {
        for (Index c = 0; c < outputs; c += kLanes) {
          for (Index i = 0; i < count; ++i) {
            write_lanes(to + i * stride + c,
                        read_lanes<Packed>(reinterpret_cast<const Element*>(table[i]) + c, Full{}),
                        Full{});
          }
        }
      } else {
        for (Index i = 0; i < count; ++i)
          Scheme::transform_rows(table + i * Scheme::kPatch, 0, outputs, to + i * stride,
                                 pitch() * kPack);
      }
    }
    if constexpr (kPack == 2) {
      for (Index p = 0; p < kPositions; ++p) {
        Element* own = rows + p * pitch() * kPack;
        if (count % 2) std::memset(own + count * stride, 0, stride * sizeof(Element));
        for (Index i = 0, terms = terms_; i < count; i += 2) {
          const Element* from = own + i * stride;
          float* to = scratch.by_item + p * item_pitch() + i / 2 * item_stride_;
          for (Index c = 0; c < terms; c += kLanes) {
            store(to + c, Operands::word(read_lanes<Packed>(from + c, Full{}),
                                         read_lanes<Packed>(from + stride + c, Full{})));
          }
        }
      }
    }
  }

  // The chunk's activations in one panel, as the right operand of the weights' gradient.
  template <class Columns, class T>
  static DK_NOINLINE void activate(const Columns group, const T* x, Index stride,
                                   const Activation activation, const Index* places, Index count,
                                   const Product out) {
    float* to = out.data;
    constexpr int kRows = kPack * Scheme::kPixels;
    Affine affine[group.kSize];
    group.each([&](int v, Index c, auto) DK_LAMBDA { affine[v] = activation.at(c); });
    for (Index i = 0; i < count * Scheme::kPixels; i += kRows, to += out.stride) {
      Index pixels[kRows];
      DK_UNROLL
      for (int r = 0; r < kRows; ++r)
        pixels[r] = kPack == 1 || i + r < count * Scheme::kPixels ? places[i + r] : -1;
      group.each([&](int v, Index c, auto n) DK_LAMBDA {
        Vec rows[kRows], expanded[kPack][kPositions];
        DK_UNROLL
        for (int r = 0; r < kRows; ++r) {
          rows[r] = r > 0 && pixels[r] < 0
                        ? Vec{}
                        : activation.apply(affine[v], load(x + pixels[r] * stride + c, n));
        }
        DK_UNROLL
        for (Index item = 0; item < kPack; ++item)
          Scheme::expand_output(rows + item * Scheme::kPixels, expanded[item]);
        DK_UNROLL
        for (Index p = 0; p < kPositions; ++p) {
          const Vec terms[] = {expanded[0][p], expanded[kPack - 1][p]};
          store(to + p * kPitch + v * kLanes, Operands::word(terms));
        }
      });
    }
  }

  void collect(NormBackward& norm_backward, const Panel& panel, Index count,
               const Scratch& scratch) const {
    for (Index first = 0; first < count; first += kCollected) {
      Tile tile{scratch.panel + first * panel.width, panel.width,
                scratch.places + first * Scheme::kPixels, lesser(kCollected, count - first),
                panel.first};
      if constexpr (!kDirect) {
        tile.rows = Scheme::collect(tile.data, kPitch, tile.rows, panel.width, tile.pixels,
                                    scratch.tile, scratch.pixels);
        tile.data = scratch.tile, tile.pixels = scratch.pixels;
      }
      norm_backward.write(tile, {panel.first, panel.last}, call_.x, activation_, call_.sink);
    }
  }

  void convolve(Job& job, Scratch& scratch) {
    scratch.ring.clear();
    scratch.patches.clear();
    const Index task = job.task;
    const Range items = split_.rows_of(task), &panels = job.panels;
    if (job.first == items.first) norm_backwards_[task].clear();
    for (Range chunk = chunk_after(job.first, items.last, kChunk); chunk.size() > 0;) {
      const Range next = chunk_after(chunk.last, items.last, kChunk);
      const Index count = chunk.size();
      const Range written = scheme_.written(chunk);
      Range next_written{}, next_read{};
      if (next.size() > 0) {
        next_written = scheme_.written(next);
        next_read = {scheme_.read(chunk).last, scheme_.read(next).last};
      }
      spread(scratch, chunk);
      Matrix x = call_.x;
      if (image_) {
        x = {scratch.windows, patch_stride(), inputs_, kPack == 1 ? kFloat32 : kBfloat16};
        scratch.patches.write(chunk, scratch.windows, x.stride);
        for (Index i = 0; i < count; ++i) scratch.places[i] = i;
      }
      for (Index index = panels.first; index < panels.last; ++index) {
        const Panel panel(index, inputs_);
        Prefetcher prefetcher;
        prefetch_backward(prefetcher, call_, panels, index, written, next_written, next_read);

        if (call_.dweight) {
          typed(x.data, x.dtype, [&](auto* values) {
            const auto body = [&](auto group) {
              activate(group, values, x.stride, activation_, scratch.places, count,
                       {scratch.panel, panel.width, false});
            };
            if constexpr (kDirect)
              for_groups(panel.first, panel.last, body);
            else
              body(AnyGroup{panel.first, panel.last});
          });
        }
        for (Index p = 0; p < kPositions; ++p) {
          float* operand = scratch.panel + p * kPitch;
          if (call_.dweight) {
            float* dweight = dweights_of(task, index) + p * terms_ * panel.width;
            multiply<Operands>(terms_, panel.width, ceil_div(count, kPack),
                               Transposed{scratch.by_item + p * item_pitch(), item_stride_},
                               operand, {dweight, panel.width, chunk.first > items.first},
                               prefetcher);
          }
          if (image_) break;
          // The activations are spent, so their gradient takes their place.
          multiply<Operands>(
              count, panel.width, words_, Strided{scratch.by_term + p * pitch(), term_stride_},
              packed(panel) + p * words_ * panel.width, {operand, panel.width, false}, prefetcher);
        }
        if (image_) continue;
        collect(norm_backwards_[task], panel, count, scratch);
      }
      chunk = next;
      if (items.last - chunk.first > kChunk) relay_.offer(job, chunk.first);
    }
  }

  const ConvBackwardCall& call_;
  const Image*
      image_;  // if given, its windows are the rows of x, and only the weights get a gradient
  const Scheme scheme_;
  const Index inputs_, outputs_, terms_, words_, term_stride_, item_stride_;
  const Split split_;
  Activation activation_;
  float* packed_;
  const Index task_floats_;
  float* dweights_;  // [task][panel][position][term][column]
  NormBackward* norm_backwards_;
  Relay relay_;
  Scratch* scratch_;
};

}  // namespace
}  // namespace dk
