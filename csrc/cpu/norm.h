// BatchNorm and a ReLU that may leak: applying them, taking moments for them, and their backward
// pass.
#pragma once

#include <cmath>

#include "tasks.h"

namespace dk {
namespace {

// One vector of channels' BN.
struct Affine {
  Vec mean, scale, beta;

  // The ReLU's input. Subtracting first leaves exactly beta on a constant channel.
  DK_INLINE Vec operator()(Vec x) const { return multiply_add(x - mean, scale, beta); }
};

// A Norm as float vectors, padded with zeros. Without a Norm it is the identity.
class Activation {
 public:
  // With a `table`, it uses that in place of one of its own.
  Activation(Arena& arena, const Norm& norm, Index channels, float* table = nullptr)
      : norm_(norm),
        channels_(channels),
        padded_(round_up(channels, kLanes)),
        table_(table ? table : arena.take<float>(floats(channels))),
        slope_(float(norm.slope)),
        leaks_(norm.slope != 0) {}

  static Index floats(Index channels) { return 4 * round_up(channels, kLanes); }

  void prepare() {
    const Vector vectors[] = {norm_.mean, norm_.gamma, norm_.beta, norm_.var};
    // The four are short and cold, so their misses had better overlap.
    for (Index c = 0; present() && c < channels_; c += kLanes) {
      for (const Vector& vector : vectors)
        prefetch(std::uintptr_t(vector.data) + c * size_of(vector.dtype));
    }
    for (Index v = 0; present() && v < 4; ++v) {
      typed(vectors[v].data, vectors[v].dtype, [&](auto* from) {
        for_vectors(0, channels_,
                    [&](Index c, auto n) { store(table_ + v * padded_ + c, load(from + c, n)); });
      });
    }
    float* __restrict scale = table_ + padded_, * __restrict rstd = table_ + 3 * padded_;
    const double eps = norm_.eps;
    for (Index c = 0, count = present() ? channels_ : 0; c < count; ++c) {
      const double reciprocal = 1 / __builtin_sqrt(rstd[c] + eps);
      rstd[c] = float(reciprocal);
      scale[c] = float(scale[c] * reciprocal);
    }
  }

  bool present() const { return norm_.mean.data != nullptr; }
  float scale(Index c) const { return table_[padded_ + c]; }
  float rstd(Index c) const { return table_[3 * padded_ + c]; }

  DK_INLINE Affine at(Index c) const {
    if (!present()) return {Vec{}, Vec{}, Vec{}};
    return {load(table_ + c), load(table_ + padded_ + c), load(table_ + 2 * padded_ + c)};
  }

  bool leaks() const { return leaks_; }
  DK_INLINE Vec rectify(Vec x) const { return leaks_ ? (x > 0 ? x : x * slope_) : relu(x); }
  DK_INLINE Vec rectify_backward(Vec g, Vec x) const {
    return leaks_ ? (x > 0 ? g : g * slope_) : (x <= 0 ? Vec{} : g);
  }
  DK_INLINE Vec apply(const Affine& affine, Vec x) const {
    return present() ? rectify(affine(x)) : x;
  }

  // Activates some columns of `rows` rows of x into scratch, whose rows are padded to whole
  // vectors.
  template <class T, class Element>
  DK_NOINLINE void apply_rows(const T* x, Index x_stride, Index rows, Range columns, Element* out,
                              Index out_stride) const {
    const Activation self = *this;
    for_groups(columns.first, columns.last, [=](auto group) DK_LAMBDA {
      Affine affine[group.kSize];
      group.each([&](int v, Index c, auto) DK_LAMBDA { affine[v] = self.at(c); });
      for (Index row = 0; row < rows; ++row) {
        group.each([&](int v, Index c, auto n) DK_LAMBDA {
          store(out + row * out_stride + (c - columns.first),
                self.apply(affine[v], load(x + row * x_stride + c, n)));
        });
      }
    });
  }

 private:
  Norm norm_;
  Index channels_, padded_;
  float* table_;
  float slope_;
  bool leaks_;
};

// Floats for some rows of a matrix, which `pixels` lists. Column `first` is at data[0].
struct Tile {
  float* data;
  Index stride;
  const Index* pixels;
  Index rows, first;

  DK_INLINE Index pixel(Index row) const { return pixels[row]; }
  DK_INLINE Vec at(Index row, Index column, auto) const {
    return load(data + row * stride + (column - first));
  }
  DK_INLINE void replace(Index, Index, auto, Vec) const {}
};

// Consecutive rows of a matrix, read where they lie as if they were a Tile.
template <class T>
struct MatrixRows {
  T* data;
  Index stride, first, rows;

  DK_INLINE Index pixel(Index row) const { return first + row; }
  DK_INLINE Vec at(Index row, Index column, auto count) const {
    return load(data + pixel(row) * stride + column, count);
  }
  DK_INLINE void replace(Index row, Index column, auto count, Vec value) const {
    store(data + pixel(row) * stride + column, value, count);
  }
};

// The moments of the rows that one task has written: sums, in doubles, of deviations from its first
// row. Plain squares would drown a small spread in a large mean.
class Tally {
 public:
  Tally(Arena& arena, Index channels)
      : pivot_(arena.take<Doubles>(ceil_div(channels, kLanes))),
        sum_(arena.take<Doubles>(ceil_div(channels, kLanes))),
        squares_(arena.take<Doubles>(ceil_div(channels, kLanes))),
        counts_(arena.take<Index>(ceil_div(channels, kLanes))) {}

  void clear(Range columns) {
    for (Index c = columns.first; c < columns.last; c += kLanes) counts_[c / kLanes] = 0;
  }

  // Stores the tile's columns into `out`, if that has data, and counts the values as stored.
  void write(const Tile& tile, Range columns, const Matrix& out, bool counted) {
    typed(out.data, out.dtype, [&](auto* to) { write(tile, columns, to, out.stride, counted); });
  }

  template <class Rows, class T>
  void write(const Rows& tile, Range columns, T* to, Index stride, bool counted) {
    for_groups(columns.first, columns.last, [&](auto group) {
      if (counted)
        write_group<true>(tile, group, to, stride);
      else
        write_group<false>(tile, group, to, stride);
    });
  }

  // Merges the columns of `count` tallies.
  static void finish(const Tally* all, Index count, Range columns, const Moments& out) {
    for (Index c = columns.first; c < columns.last; ++c) {
      const double pivot = lane(all->pivot_, c);
      double rows = 0, sum = 0, squares = 0;
      for (Index i = 0; i < count; ++i) {
        const Tally& tally = all[i];
        const double shift = lane(tally.pivot_, c) - pivot, own = lane(tally.sum_, c);
        const double own_rows = tally.counts_[c / kLanes];
        sum += own + shift * own_rows;
        squares += lane(tally.squares_, c) + shift * (2 * own + shift * own_rows);
        rows += own_rows;
      }
      const double mean = sum / rows, var = squares / rows - mean * mean;
      out.mean[c] = float(pivot + mean);
      out.var[c] = float(var < 0 ? 0 : var);
    }
  }

 private:
  template <bool Counted, class Rows, class Columns, class T>
  DK_NOINLINE void write_group(const Rows tile, const Columns group, T* to, Index stride) {
    Doubles pivot[group.kSize], sum[group.kSize] = {}, squares[group.kSize] = {};
    // For values with half their digits, floats are exact enough around the tile's own first row.
    constexpr bool kNarrow = sizeof(T) < sizeof(float);
    Vec near[group.kSize], near_sum[group.kSize] = {}, near_squares[group.kSize] = {};
    group.each([&](int v, Index c, auto n) DK_LAMBDA {
      near[v] = Format<T>::widen(Format<T>::narrow(tile.at(0, c, n)));
      if (Counted && counts_[c / kLanes] == 0)
        pivot[v] = widened(near[v]);
      else if (Counted)
        pivot[v] = pivot_[c / kLanes], sum[v] = sum_[c / kLanes], squares[v] = squares_[c / kLanes];
    });
    for (Index row = 0; row < tile.rows; ++row) {
      const Index offset = tile.pixel(row) * stride;
      group.each([&](int v, Index c, auto n) DK_LAMBDA {
        const auto stored = Format<T>::narrow(tile.at(row, c, n));
        if (to) write_lanes(to + offset + c, stored, n);
        if constexpr (Counted && kNarrow) {
          const Vec deviation = Format<T>::widen(stored) - near[v];
          near_sum[v] += deviation;
          near_squares[v] = multiply_add(deviation, deviation, near_squares[v]);
        } else if constexpr (Counted) {
          const Doubles value = widened(stored);
          DK_UNROLL
          for (int half = 0; half < 2; ++half) {
            const auto deviation = value.half[half] - pivot[v].half[half];
            sum[v].half[half] += deviation;
            squares[v].half[half] += deviation * deviation;
          }
        }
      });
    }
    group.each([&](int v, Index, auto) DK_LAMBDA {
      for (int half = 0; Counted && kNarrow && half < 2; ++half) {
        const auto shift = widened(near[v]).half[half] - pivot[v].half[half];
        const auto own = widened(near_sum[v]).half[half], moved = shift * double(tile.rows);
        sum[v].half[half] += own + moved;
        squares[v].half[half] += widened(near_squares[v]).half[half] + shift * (2 * own + moved);
      }
    });
    group.each([&](int v, Index c, auto) DK_LAMBDA {
      if (Counted)
        pivot_[c / kLanes] = pivot[v], sum_[c / kLanes] = sum[v], squares_[c / kLanes] = squares[v],
                   counts_[c / kLanes] += tile.rows;
    });
  }

  Doubles *pivot_, *sum_, *squares_;
  Index* counts_;  // of rows, for each vector of columns
};

// Takes one task's gradients of activations back through ReLU and BN, into a Sink.
class NormBackward {
 public:
  NormBackward(Arena& arena, Index channels)
      : padded_(round_up(channels, kLanes)), sums_(arena.take<Doubles>(2 * padded_ / kLanes)) {}

  void clear() { std::memset(sums_, 0, 2 * padded_ * sizeof(double)); }

  // It offers the tile each activation in its gradient's place.
  template <class Rows = Tile>
  void write(const Rows& tile, Range columns, const Matrix& x, const Activation& activation,
             const Sink& sink) {
    typed(x.data, x.dtype, [&]<class T>(T* values) {
      for_groups(columns.first, columns.last, [&](auto group) {
        write_group(tile, group, values, x.stride, static_cast<T*>(sink.partial.data),
                    sink.partial.stride, sink.accumulate, activation);
      });
    });
  }

  // Sums the columns of `count` of them.
  static void finish(const NormBackward* all, Index count, Range columns, Index pixels,
                     const Activation& activation, const Sink& sink) {
    const double per_pixel = 1.0 / double(pixels);
    for (Index c = columns.first; activation.present() && c < columns.last; ++c) {
      double dbeta = 0, moment = 0;
      for (Index i = 0; i < count; ++i) {
        dbeta += lane(all[i].sums_, c);
        moment += lane(all[i].sums_, all->padded_ + c);
      }
      const double rstd = activation.rstd(c), dgamma = moment * rstd;
      sink.dbeta[c] = float(dbeta);
      sink.dgamma[c] = float(dgamma);
      if (sink.correction.offset) {
        sink.correction.offset[c] += activation.scale(c) * per_pixel * dbeta;
        sink.correction.slope[c] += activation.scale(c) * per_pixel * rstd * dgamma;
      }
    }
  }

 private:
  template <class Rows, class Columns, class T>
  DK_NOINLINE void write_group(const Rows tile, const Columns group, const T* x, Index x_stride,
                               T* partial, Index stride, bool accumulate,
                               const Activation activation) {
    Affine affine[group.kSize];
    Vec sum[group.kSize] = {}, moment[group.kSize] = {};
    group.each([&](int v, Index c, auto) DK_LAMBDA { affine[v] = activation.at(c); });
    for (Index row = 0; row < tile.rows; ++row) {
      const T* values = x + tile.pixel(row) * x_stride;
      T* to = partial + tile.pixel(row) * stride;
      Vec g[group.kSize];
      group.each([&](int v, Index c, auto n) DK_LAMBDA { g[v] = tile.at(row, c, n); });
      if (activation.present()) {
        group.each([&](int v, Index c, auto n) DK_LAMBDA {
          const Vec value = load(values + c, n), before_relu = affine[v](value);
          tile.replace(row, c, n, activation.rectify(before_relu));
          g[v] = activation.rectify_backward(g[v], before_relu);
          sum[v] += g[v];
          moment[v] = multiply_add(g[v], value - affine[v].mean, moment[v]);
          g[v] *= affine[v].scale;
        });
      } else {
        group.each([&](int, Index c, auto n)
                       DK_LAMBDA { tile.replace(row, c, n, load(values + c, n)); });
      }
      if (accumulate)
        group.each([&](int v, Index c, auto n) DK_LAMBDA { g[v] += load(to + c, n); });
      group.each([&](int v, Index c, auto n) DK_LAMBDA { store(to + c, g[v], n); });
    }
    group.each([&](int v, Index c, auto)
                   DK_LAMBDA { add(c, sum[v]), add(padded_ + c, moment[v]); });
  }

  DK_INLINE void add(Index at, Vec v) {
    DK_UNROLL
    for (int half = 0; half < 2; ++half) sums_[at / kLanes].half[half] += widened(v).half[half];
  }

  Index padded_;
  Doubles* sums_;
};

// Settles some rows of a gradient into `out`. Scratch is `Padded` to whole vectors.
template <bool Padded, class T, class Element>
DK_NOINLINE void settle_rows(const T* partial, const Gradient gradient, Range rows, Element* out,
                             Index out_stride) {
  const Correction correction = gradient.correction;
  const T* values = static_cast<const T*>(gradient.values.data);
  for_groups(0, gradient.partial.columns, [=](auto group) DK_LAMBDA {
    Affine owed[group.kSize] = {};
    group.each([&](int v, Index c, auto n) DK_LAMBDA {
      if (correction.offset)
        owed[v] = {load(correction.mean + c, n), load(correction.slope + c, n),
                   load(correction.offset + c, n)};
    });
    for (Index row = rows.first; row < rows.last; ++row) {
      Element* to = out + (row - rows.first) * out_stride;
      group.each([&](int v, Index c, auto n) DK_LAMBDA {
        Vec g = load(partial + row * gradient.partial.stride + c, n);
        if (correction.offset) g -= owed[v](load(values + row * gradient.values.stride + c, n));
        if (Padded)
          store(to + c, g);
        else
          store(to + c, g, n);
      });
    }
  });
}

inline Index settle(const SettleCall& call) {
  const Split split(call.host.threads, call.rows, 1, 0, 0);
  parallel(split.tasks(), [&](Index task) {
    const Range rows = split.rows_of(task);
    typed(call.gradient.partial.data, call.gradient.partial.dtype, [&](auto* partial) {
      typed(call.out.data, call.out.dtype, [&](auto* out) {
        for (Index row = rows.first; row < rows.last; row += 16) {
          for (Index next = row + 16; next < row + 32; ++next)
            prefetch_row(call.gradient.partial, next), prefetch_row(call.gradient.values, next);
          settle_rows<false>(partial, call.gradient, {row, lesser(row + 16, rows.last)},
                             out + row * call.out.stride, call.out.stride);
        }
      });
    });
  });
  return 0;
}

}  // namespace
}  // namespace dk
