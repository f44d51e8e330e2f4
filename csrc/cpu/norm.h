// BatchNorm and ReLU: applying them, taking moments for them, and their backward pass.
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
  Activation(Arena& arena, const Norm& norm, Index channels)
      : norm_(norm), channels_(channels), padded_(round_up(channels, kLanes)),
        table_(arena.take<float>(4 * padded_)) {}

  void prepare() {
    const Vector vectors[] = {norm_.mean, norm_.gamma, norm_.beta, norm_.var};
    for (Index v = 0; present() && v < 4; ++v) {
      typed(vectors[v].data, vectors[v].dtype, [&](auto* from) {
        for_vectors(0, channels_, [&](Index c, auto n) { store(table_ + v * padded_ + c, load(from + c, n)); });
      });
    }
    float *__restrict scale = table_ + padded_, *__restrict rstd = table_ + 3 * padded_;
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

  DK_INLINE Vec apply(const Affine& affine, Vec x) const { return present() ? relu(affine(x)) : x; }

 private:
  Norm norm_;
  Index channels_, padded_;
  float* table_;
};

// Floats for some rows of a matrix, which `pixels` lists. Column `first` is at data[0].
struct Tile {
  float* data;
  Index stride;
  const Index* pixels;
  Index rows, first;
};

// The moments of the rows that one task has written.
class Tally {
 public:
  Tally(Arena& arena, Index channels)
      : mean_(arena.take<double>(round_up(channels, kLanes))),
        squares_(arena.take<double>(round_up(channels, kLanes))) {}

  // Stores the tile's columns into `out`, if that has data, and counts the values as stored.
  void write(const Tile& tile, Range columns, const Matrix& out, bool counted) {
    typed(out.data, out.dtype, [&, tile, stride = out.stride]<class T>(T* to) {
      for_vectors(columns.first, columns.last, [&](Index c, auto n) DK_LAMBDA {
        const float* from = tile.data + (c - tile.first);
        // Deviations from the first row: plain squares would drown a small spread in a large mean.
        const Vec pivot = Format<T>::widen(Format<T>::narrow(load(from)));
        Vec sum{}, squares{};
        for (Index row = 0; row < tile.rows; ++row) {
          const auto stored = Format<T>::narrow(load(from + row * tile.stride));
          if (to) write_lanes(to + tile.pixels[row] * stride + c, stored, n);
          const Vec deviation = Format<T>::widen(stored) - pivot;
          sum += deviation;
          squares = multiply_add(deviation, deviation, squares);
        }
        if (counted) merge(c, tile.rows, pivot, sum, squares);
      });
    });
    count_ += tile.rows;
  }

  // Merges the columns of `count` tallies that lie `step` apart.
  static void finish(const Tally* all, Index count, Index step, Range columns, const Moments& out) {
    for (Index c = columns.first; c < columns.last; ++c) {
      double rows = 0, mean = 0, squares = 0;
      for (Index i = 0; i < count; ++i) {
        const Tally& tally = all[i * step];
        const double delta = tally.mean_[c] - mean, weight = tally.count_ / (rows + tally.count_);
        mean += delta * weight;
        squares += tally.squares_[c] + delta * delta * rows * weight;
        rows += tally.count_;
      }
      out.mean[c] = float(mean);
      out.var[c] = float((squares < 0 ? 0 : squares) / rows);
    }
  }

 private:
  void merge(Index c, Index rows, Vec pivot, Vec sum, Vec squares) {
    typedef double Doubles __attribute__((vector_size(8 * kLanes), aligned(8)));
    Doubles &mean = *reinterpret_cast<Doubles*>(mean_ + c), &total = *reinterpret_cast<Doubles*>(squares_ + c);
    if (count_ == 0) mean = total = Doubles{};
    const Doubles wide_sum = __builtin_convertvector(sum, Doubles), shift = wide_sum * (1.0 / rows);
    const Doubles delta = __builtin_convertvector(pivot, Doubles) + shift - mean;
    const double weight = double(rows) / double(count_ + rows);
    mean += delta * weight;
    total += __builtin_convertvector(squares, Doubles) - wide_sum * shift + delta * delta * (count_ * weight);
  }

  double *mean_, *squares_;
  Index count_ = 0;
};

// Takes one task's gradients of activations back through ReLU and BN, into a Sink.
class Drain {
 public:
  Drain(Arena& arena, Index channels)
      : padded_(round_up(channels, kLanes)), sums_(arena.take<double>(2 * padded_)) {}

  void clear() { std::memset(sums_, 0, 2 * padded_ * sizeof(double)); }

  void write(const Tile& tile, Range columns, const Matrix& x, const Activation& activation,
             const Sink& sink) {
    const Index x_stride = x.stride, stride = sink.partial.stride;
    const bool accumulate = sink.accumulate, present = activation.present();
    typed(x.data, x.dtype, [&, tile]<class T>(T* values) {
      T* partial = static_cast<T*>(sink.partial.data);
      for_vectors(columns.first, columns.last, [&](Index c, auto n) DK_LAMBDA {
        const Affine affine = activation.at(c);
        const float* from = tile.data + (c - tile.first);
        Vec sum{}, moment{};
        for (Index row = 0; row < tile.rows; ++row) {
          const Index pixel = tile.pixels[row];
          Vec g = load(from + row * tile.stride);
          if (present) {
            const Vec value = load(values + pixel * x_stride + c, n);
            g = affine(value) <= 0 ? Vec{} : g;
            sum += g;
            moment = multiply_add(g, value - affine.mean, moment);
            g *= affine.scale;
          }
          T* to = partial + pixel * stride + c;
          store(to, accumulate ? load(to, n) + g : g, n);
        }
        typedef double Doubles __attribute__((vector_size(8 * kLanes), aligned(8)));
        *reinterpret_cast<Doubles*>(sums_ + c) += __builtin_convertvector(sum, Doubles);
        *reinterpret_cast<Doubles*>(sums_ + padded_ + c) += __builtin_convertvector(moment, Doubles);
      });
    });
  }

  // Sums the columns of `count` drains that lie `step` apart.
  static void finish(const Drain* all, Index count, Index step, Range columns, Index pixels,
                     const Activation& activation, const Sink& sink) {
    const double per_pixel = 1.0 / double(pixels);
    for (Index c = columns.first; activation.present() && c < columns.last; ++c) {
      double dbeta = 0, moment = 0;
      for (Index i = 0; i < count; ++i) {
        dbeta += all[i * step].sums_[c];
        moment += all[i * step].sums_[all->padded_ + c];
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
  Index padded_;
  double* sums_;
};

// Calls use(column, count, vector) for one row of a settled gradient, whose storage type is T.
template <class T, class Use>
DK_INLINE void settle_row(const T* partial, const Gradient& gradient, Index pixel, Use use) {
  const Correction correction = gradient.correction;
  const Index columns = gradient.partial.columns;
  partial += pixel * gradient.partial.stride;
  if (!correction.offset) {
    return for_vectors(0, columns, [&](Index c, auto n) DK_LAMBDA { use(c, n, load(partial + c, n)); });
  }
  const T* values = static_cast<const T*>(gradient.values.data) + pixel * gradient.values.stride;
  for_vectors(0, columns, [&](Index c, auto n) DK_LAMBDA {
    const Vec centred = load(values + c, n) - load(correction.mean + c, n);
    const Vec owed = multiply_add(centred, load(correction.slope + c, n), load(correction.offset + c, n));
    use(c, n, load(partial + c, n) - owed);
  });
}

inline Index settle(const SettleCall& call) {
  const Split split(call.host.threads, call.rows, 1, 0, 0);
  parallel(split.tasks(), [&](Index task) {
    const Range rows = split.rows_of(task);
    typed(call.gradient.partial.data, call.gradient.partial.dtype, [&](auto* partial) {
      typed(call.out.data, call.out.dtype, [&](auto* out) {
        for (Index row = rows.first; row < rows.last; ++row) {
          auto* to = out + row * call.out.stride;
          settle_row(partial, call.gradient, row, [&](Index c, auto n, Vec v) DK_LAMBDA { store(to + c, v, n); });
        }
      });
    });
  });
  return 0;
}

}  // namespace
}  // namespace dk
