// The backward pass of conv(relu(bn(x)), weight), in one pass over x.
//
// The activations' gradient is a convolution of dy with the mirrored weights. Its left operand D
// holds, for each item, the neighbouring rows of dy side by side. The same D gives the weights'
// gradient, as D^T times the activations, so only the narrow dy is ever read with a halo.
#pragma once

#include "norm.h"
#include "schemes.h"

namespace dk {
namespace {

template <class Scheme>
class ConvBackward {
  using Operands = typename Scheme::Operands;
  static constexpr bool kDirect = Scheme::kPositions == 1;
  static constexpr Index kPositions = Scheme::kPositions, kChunk = Scheme::kChunk, kPack = Operands::kPack;
  static constexpr Index kPitch = kChunk * kPanel + 16;

  struct Scratch {
    Ring ring;
    const float** table;
    Index *places, *pixels;
    float *spread, *by_term, *by_item;  // D; in pairs along its rows; in pairs along its columns
    float *panel, *tile, *dweight;

    Scratch(Arena& arena, const ConvBackward& conv)
        : ring(arena, conv.scheme_.ring_rows(), conv.outputs_),
          table(arena.take<const float*>(conv.scheme_.segments * kChunk * Scheme::kPatch)),
          places(arena.take<Index>(kChunk * Scheme::kPixels)),
          pixels(arena.take<Index>(kChunk * Scheme::kPixels + 1)),
          spread(arena.take<float>(kPositions * conv.spread_pitch())),
          by_term(kPack == 1 ? spread : arena.take<float>(kChunk * conv.term_stride_)),
          by_item(kPack == 1 ? spread : arena.take<float>(kChunk / kPack * conv.stride_)),
          panel(arena.take<float>(kPositions * kPitch)),
          tile(arena.take<float>((kChunk * Scheme::kPixels + 1) * kPanel)),
          dweight(arena.take<float>(conv.call_.dweight ? ceil_div(conv.split_.panels, conv.split_.panel_groups) * conv.panel_floats() : 0)) {}
  };

 public:
  static Index run(const ConvBackwardCall& call) {
    Arena arena(call.host);
    ConvBackward conv(arena, call);
    if (!arena.fits()) return arena.used();
    conv.compute();
    return 0;
  }

 private:
  ConvBackward(Arena& arena, const ConvBackwardCall& call)
      : call_(call), scheme_(call.grid, call.weight), inputs_(call.x.columns),
        outputs_(call.dy.partial.columns), terms_(scheme_.segments * outputs_), words_(ceil_div(terms_, kPack)),
        // A segment's last vector may spill into the next, or into this padding.
        stride_(scratch_stride(terms_ - outputs_ + round_up(outputs_, kLanes))),
        term_stride_(kPack == 1 ? stride_ : scratch_stride(ceil_div(stride_, kPack))),
        split_(call.host.threads, scheme_.items, ceil_div(inputs_, kPanel), 0.15, 48),
        activation_(arena, call.norm, inputs_),
        packed_(arena.take<float>(kPositions * words_ * round_up(inputs_, kLanes))),
        drains_(arena.take_each<Drain>(split_.tasks(), inputs_)),
        scratch_(arena.take_each<Scratch>(split_.tasks(), *this)) {}

  Index spread_pitch() const { return kChunk * stride_ + 16; }
  Index panel_floats() const { return kPositions * terms_ * kPanel; }

  // [position][word][column]
  float* packed(const Panel& panel) const { return packed_ + panel.first * kPositions * words_; }

  // Where the weight is for an output, an input, and a tap as dy's neighbours are numbered.
  Index weight_index(Index o, Index c, Index tap) const {
    const Index taps = scheme_.taps, mirrored = taps - 1 - tap;
    return o * inputs_ * taps + (call_.weight.channels_last ? mirrored * inputs_ + c : c * taps + mirrored);
  }
  Index input_step() const { return call_.weight.channels_last ? 1 : scheme_.taps; }

  void compute() {
    activation_.prepare();
    const bool shared = split_.row_groups > 1;
    const auto part = [&](Index task, Index count) { return share(count, split_.row_group(task), split_.row_groups); };
    if (shared) parallel(split_.tasks(), [&](Index task) { pack(split_.panels_of(task), part(task, words_)); });
    parallel(split_.tasks(), [&](Index task) {
      if (!shared) pack(split_.panels_of(task), {0, words_});
      convolve(task);
      if (!shared) finish(task, {0, terms_});
    });
    if (shared) parallel(split_.tasks(), [&](Index task) { finish(task, part(task, terms_)); });
  }

  void pack(Range panels, Range words) const {
    typed(call_.weight.data, call_.weight.dtype, [&](auto* weight) {
      for (Index word = words.first; word < words.last; ++word) {
        Index segment[kPack], o[kPack];
        for (Index i = 0; i < kPack; ++i) segment[i] = (word * kPack + i) / outputs_, o[i] = (word * kPack + i) % outputs_;
        for (Index index = panels.first; index < panels.last; ++index) {
          const Panel panel(index, inputs_);
          for_vectors(panel.first, panel.last, [&](Index c, int n) DK_LAMBDA {
            Vec g[Scheme::kSegmentTaps], u[kPositions];
            for (Index t = 0; t < Scheme::kSegmentTaps; ++t) {
              Vec terms[kPack] = {};
              for (Index i = 0; i < kPack && segment[i] < scheme_.segments; ++i) {
                terms[i] = gather(weight + weight_index(o[i], c, segment[i] * Scheme::kSegmentTaps + t), input_step(), n);
              }
              g[t] = Operands::word(terms);
            }
            Scheme::transform_weight(g, u);
            for (Index p = 0; p < kPositions; ++p) store(packed(panel) + (p * words_ + word) * panel.width + (c - panel.first), u[p]);
          });
        }
      }
    });
  }

  // Sums what the tasks with this one's panels have found, for some terms.
  void finish(Index task, Range terms) const {
    const Index group = task % split_.panel_groups;
    const Range panels = split_.panels_of(task);
    if (task == group) {
      const Range columns{panels.first * kPanel, lesser(panels.last * kPanel, inputs_)};
      Drain::finish(drains_ + group, split_.row_groups, split_.panel_groups, columns, scheme_.pixels, activation_, call_.sink);
    }
    if (!call_.dweight) return;
    typed(call_.dweight, call_.weight.dtype, [&](auto* dweight) {
      for (Index term = terms.first; term < terms.last; ++term) {
        const Index segment = term / outputs_, o = term % outputs_;
        for (Index index = panels.first; index < panels.last; ++index) {
          const Panel panel(index, inputs_);
          for_vectors(panel.first, panel.last, [&](Index c, int n) DK_LAMBDA {
            const Index at = (index - panels.first) * panel_floats() + term * panel.width + (c - panel.first);
            Vec u[kPositions] = {}, g[Scheme::kSegmentTaps];
            for (Index other = group; other < split_.tasks(); other += split_.panel_groups) {
              for (Index p = 0; p < kPositions; ++p) u[p] += load(scratch_[other].dweight + at + p * terms_ * panel.width);
            }
            Scheme::restore_weight(u, g);
            for (Index t = 0; t < Scheme::kSegmentTaps; ++t) {
              scatter(dweight + weight_index(o, c, segment * Scheme::kSegmentTaps + t), input_step(), g[t], n);
            }
          });
        }
      }
    });
  }

  // Builds D for the chunk.
  void spread(Scratch& scratch, Range chunk) const {
    const Index count = chunk.size(), stride = stride_, outputs = outputs_, segments = scheme_.segments;
    const bool pointwise = scheme_.taps == 1;
    typed(call_.dy.partial.data, call_.dy.partial.dtype, [&, dy = call_.dy](auto* partial) {
      const auto fill = [&](Index pixel, float* row) DK_LAMBDA {
        settle_row(partial, dy, pixel, [&](Index c, auto, Vec v) DK_LAMBDA { store(row + c, v); });
      };
      if (!pointwise) return scratch.ring.cover(scheme_.read(chunk), fill);
      for (Index i = 0; i < count; ++i) fill(scratch.places[i] = chunk.first + i, scratch.spread + i * stride);
    });
    if (!pointwise) scheme_.locate(chunk, scratch.ring, scratch.table, scratch.places);
    for (Index i = 0; !pointwise && i < count; ++i) {
      for (Index segment = 0; segment < segments; ++segment) {
        const float* const* rows = scratch.table + (segment * kChunk + i) * Scheme::kPatch;
        float* to = scratch.spread + i * stride + segment * outputs;
        if constexpr (kDirect) {
          const float* from = *rows;
          for (Index c = 0; c < outputs; c += kLanes) store(to + c, load(from + c));
        } else {
          Scheme::transform_rows(rows, 0, outputs, to, spread_pitch());
        }
      }
    }
    if constexpr (kPack == 2) {
      for (Index i = 0; i < count; i += 2) {
        const float* from = scratch.spread + i * stride;
        auto* first = reinterpret_cast<Bfloat16*>(scratch.by_term + i * term_stride_);
        auto* second = first + 2 * term_stride_;
        float* both = scratch.by_item + i / 2 * stride;
        for_vectors(0, terms_, [&](Index c, auto n) DK_LAMBDA {
          const Vec pair[] = {load(from + c, n), i + 1 < count ? load(from + stride + c, n) : Vec{}};
          store(first + c, pair[0]);
          store(second + c, pair[1]);
          store(both + c, Operands::word(pair));
        });
      }
    }
  }

  // The chunk's activations in one panel, as the right operand of the weights' gradient.
  void activate(const Scratch& scratch, Index count, const Panel& panel) const {
    typed(call_.x.data, call_.x.dtype, [&, activation = activation_, stride = call_.x.stride](auto* x) {
      const Index* places = scratch.places;
      const Index width = panel.width;
      for_vectors(panel.first, panel.last, [&](Index c, auto n) DK_LAMBDA {
        const Affine affine = activation.at(c);
        const auto at = [&](Index pixel) DK_LAMBDA {
          return pixel < 0 ? Vec{} : activation.apply(affine, load(x + pixel * stride + c, n));
        };
        float* to = scratch.panel + (c - panel.first);
        for (Index i = 0; i < count; i += kPack, to += width) {
          if constexpr (kDirect) {
            const Vec terms[] = {at(places[i]), at(kPack == 2 && i + 1 < count ? places[i + 1] : -1)};
            store(to, Operands::word(terms));
          } else {
            const Vec pixels[] = {at(places[4 * i]), at(places[4 * i + 1]), at(places[4 * i + 2]), at(places[4 * i + 3])};
            Vec expanded[kPositions];
            Scheme::expand_output(pixels, expanded);
#pragma GCC unroll 16
            for (Index p = 0; p < kPositions; ++p) store(to + p * kPitch, expanded[p]);
          }
        }
      });
    });
  }

  void convolve(Index task) {
    Scratch& scratch = scratch_[task];
    const Range items = split_.rows_of(task), panels = split_.panels_of(task);
    drains_[task].clear();
    for (Range chunk = chunk_after(items.first, items.last, kChunk); chunk.size() > 0;) {
      const Range next = chunk_after(chunk.last, items.last, kChunk);
      const Index count = chunk.size();
      spread(scratch, chunk);
      for (Index index = panels.first; index < panels.last; ++index) {
        const Panel panel(index, inputs_);
        Prefetcher prefetcher(kPositions * count * words_ * panel.width * (call_.dweight ? 2 : 1));
        prefetcher.add(call_.sink.partial, scheme_.written(chunk), {panel.first, panel.last});
        if (index + 1 < panels.last) {
          prefetcher.add(call_.x, scheme_.written(chunk), {panel.last, Panel(index + 1, inputs_).last});
        } else if (next.size() > 0) {
          const Panel first(panels.first, inputs_);
          const Range rows{scheme_.read(chunk).last, scheme_.read(next).last};
          prefetcher.add(call_.dy.partial, rows, {0, outputs_});
          prefetcher.add(call_.dy.values, rows, {0, outputs_});
          prefetcher.add(call_.x, scheme_.written(next), {first.first, first.last});
        }

        if (call_.dweight) activate(scratch, count, panel);
        for (Index p = 0; p < kPositions; ++p) {
          float* operand = scratch.panel + p * kPitch;
          if (call_.dweight) {
            float* dweight = scratch.dweight + (index - panels.first) * panel_floats() + p * terms_ * panel.width;
            multiply<Operands>(terms_, panel.width, ceil_div(count, kPack), Transposed{scratch.by_item + p * spread_pitch(), stride_},
                               operand, {dweight, panel.width, chunk.first > items.first}, prefetcher);
          }
          // The activations are spent, so their gradient takes their place.
          multiply<Operands>(count, panel.width, words_, Strided{scratch.by_term + p * spread_pitch(), term_stride_},
                             packed(panel) + p * words_ * panel.width, {operand, panel.width, false}, prefetcher);
        }
        Tile tile{scratch.panel, panel.width, scratch.places, count, panel.first};
        if constexpr (!kDirect) {
          tile.data = scratch.tile, tile.pixels = scratch.pixels;
          tile.rows = Scheme::collect(scratch.panel, kPitch, count, panel.width, scratch.places, scratch.tile, scratch.pixels);
        }
        drains_[task].write(tile, {panel.first, panel.last}, call_.x, activation_, call_.sink);
      }
      chunk = next;
    }
  }

  const ConvBackwardCall& call_;
  const Scheme scheme_;
  const Index inputs_, outputs_, terms_, words_, stride_, term_stride_;
  const Split split_;
  Activation activation_;
  float* packed_;
  Drain* drains_;
  Scratch* scratch_;
};

}  // namespace
}  // namespace dk
