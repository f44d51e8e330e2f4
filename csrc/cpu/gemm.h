// The one matrix product that every convolution reduces to, on operands that are in the cache.
#pragma once

#include "tasks.h"

namespace dk {
namespace {

// Right-hand operands are stored as panels of up to kPanel columns, each contiguous.
struct Panel {
  Index first, last, width;  // `width` counts the padding to whole vectors

  Panel(Index index, Index columns)
      : first(index * kPanel),
        last(lesser(first + kPanel, columns)),
        width(round_up(last - first, kLanes)) {}
};

inline Range columns_of(Range panels, Index columns) {
  return {panels.first * kPanel, lesser(panels.last * kPanel, columns)};
}

// Whether scratch, whose rows are whole vectors, holds no infinity and no NaN.
inline bool is_finite(const float* data, Index rows, Index width, Index stride) {
  Bits largest{};
  for (Index row = 0; row < rows; ++row) {
    for (Index c = 0; c < width; c += 2 * kLanes) {
      const float* from = data + row * stride + c;
      const Bits a = (Bits)load(from) << 1, b = (Bits)load(from + (c + kLanes < width ? kLanes : 0))
                                                << 1;
      const Bits larger = a > b ? a : b;
      largest = larger > largest ? larger : largest;
    }
  }
  bool finite = true;
  for (int i = 0; i < kLanes; ++i) finite &= largest[i] < 0xff000000;
  return finite;
}

inline bool is_finite(const Matrix& matrix, Index rows, Index threads) {
  bool finite = true;
  parallel(threads, [&](Index task) {
    const Range own = share(rows, task, threads);
    Vec zeros{};  // or NaN
    typed(matrix.data, matrix.dtype, [&](auto* data) {
      for (Index row = own.first; row < own.last; ++row) {
        for_vectors(0, matrix.columns, [&](Index c, auto n) DK_LAMBDA {
          zeros += load(data + row * matrix.stride + c, n) * 0.0f;
        });
      }
    });
    if (!is_finite(reinterpret_cast<const float*>(&zeros), 1, kLanes, 0))
      __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
  });
  return finite;
}

// Lists the cache lines that the next step will read. The products fetch one with each term, which
// hides the memory's latency without ever filling the core's queue of misses.
class Prefetcher {
 public:
  void add(const Matrix& matrix, Range rows, Range columns) {
    if (!matrix.data) return;
    const Index size = size_of(matrix.dtype), stride = matrix.stride * size,
                bytes = columns.size() * size;
    std::uintptr_t row =
        reinterpret_cast<std::uintptr_t>(matrix.data) + rows.first * stride + columns.first * size;
    const Index lines = ceil_div(bytes + (stride % 64 ? 48 : row % 64), 64);
    const Index count = greater(0, lesser(rows.size(), (kCapacity - end_) / lines));
    std::uintptr_t* to = lines_ + end_;
    if (stride <= lines * 64) {
      const Index total = lesser(ceil_div(count * stride, 64), count * lines);
      for (Index i = 0; i < total; ++i) to[i] = row + 64 * i;
      end_ += total;
      return;
    }
    for (Index r = 0; r < count; ++r, row += stride, to += lines) {
      for (Index i = 0; i < lines; i += 4) {
        DK_UNROLL
        for (Index j = 0; j < 4; ++j) to[i + j] = row + 64 * (i + j);
      }
    }
    end_ += count * lines;
  }

  // The next `count` lines, or null when none are left.
  DK_INLINE const std::uintptr_t* take(Index count) {
    if (next_ >= end_ || count > kCapacity) return nullptr;
    for (Index i = end_; i < next_ + count; ++i) lines_[i] = lines_[next_];
    next_ += count;
    return lines_ + next_ - count;
  }

  // How many lines each of `steps` must fetch.
  Index per_step(Index steps) const { return ceil_div(end_ - next_, steps); }

  DK_INLINE void fetch(Index count) {
    const Index last = lesser(next_ + count, end_);
    for (Index i = next_; i < last; ++i) prefetch(lines_[i]);
    next_ = last;
  }

 private:
  static constexpr Index kCapacity = 4096;
  Index next_ = 0, end_ = 0;
  std::uintptr_t lines_[2 * kCapacity];
};

// Spreads the next call's weights over the `steps` of a task, if that is to fetch them.
class Upcoming {
 public:
  Upcoming(const Host& host, bool fetches, Index steps)
      : weights_(host.upcoming),
        rows_(fetches ? host.upcoming_rows : 0),
        each_(ceil_div(rows_, greater(steps, 1))) {}

  void add_to(Prefetcher& prefetcher) {
    const Range rows{next_, lesser(next_ + each_, rows_)};
    if (rows.size() > 0) prefetcher.add(weights_, rows, {0, weights_.columns});
    next_ = rows.last;
  }

 private:
  Matrix weights_;
  Index rows_, each_, next_ = 0;
};

// Left-hand operands. Each gives word `k` of row `i` in a segment of the sum.

// Rows anywhere in memory: table[segment * pitch + i].
struct Gathered {
  const float* const* table;
  Index pitch, segments, offset = 0;

  Gathered at(Index row, Index word) const { return {table + row, pitch, segments, word}; }
  Gathered segment(Index index) const { return {table + index * pitch, pitch, 1}; }
  DK_INLINE const float* row(Index segment, int i) const {
    return table[segment * pitch + i] + offset;
  }
  static constexpr Index step() { return 1; }
};

struct Strided {
  const float* data;
  Index stride;
  static constexpr Index segments = 1;

  Strided at(Index row, Index word) const { return {data + row * stride + word, stride}; }
  DK_INLINE const float* row(Index, int i) const { return data + i * stride; }
  static constexpr Index step() { return 1; }
};

struct Transposed {
  const float* data;
  Index stride;
  static constexpr Index segments = 1;

  Transposed at(Index row, Index word) const { return {data + row + word * stride, stride}; }
  DK_INLINE const float* row(Index, int i) const { return data + i; }
  Index step() const { return stride; }
};

struct Product {
  float* data;
  Index stride;
  bool add;
  Index block = 128;  // about how many words are summed before they join the result
};

template <class Operands, int Rows, int Vectors, class Left>
DK_NOINLINE void multiply_tile(const Left& left, const float* right, Index words,
                               const Product& out, Prefetcher& prefetcher) {
  Vec sums[Rows][Vectors];
  DK_UNROLL
  for (int i = 0; i < Rows; ++i) {
    DK_UNROLL
    for (int j = 0; j < Vectors; ++j) sums[i][j] = Vec{};
  }
  const Index step = left.step();
  Index segment = 0;
  do {
    // Counting up to zero leaves just enough registers for twelve rows.
    const float* rows[Rows];
    DK_UNROLL
    for (int i = 0; i < Rows; ++i) rows[i] = left.row(segment, i) + words * step;
    const auto term = [&](Index k) DK_LAMBDA {
      Vec b[Vectors];
      DK_UNROLL
      for (int j = 0; j < Vectors; ++j) b[j] = load(right + j * kLanes);
      DK_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Vec a = splat(rows[i][k * step]);
        DK_UNROLL
        for (int j = 0; j < Vectors; ++j) sums[i][j] = Operands::accumulate(sums[i][j], a, b[j]);
      }
      right += Vectors * kLanes;
    };
    Index k = -words;
    if (const std::uintptr_t* lines = prefetcher.take(words)) {
      lines += words;
      do {
        prefetch(lines[k]);
        term(k);
      } while (++k != 0);
    } else {
      do term(k);
      while (++k != 0);
    }
  } while (++segment < left.segments);

  float* to = out.data;
  const Index stride = out.stride;
  if (out.add) {
    DK_UNROLL
    for (int i = 0; i < Rows; ++i) {
      DK_UNROLL
      for (int j = 0; j < Vectors; ++j) sums[i][j] += load(to + i * stride + j * kLanes);
    }
  }
  DK_UNROLL
  for (int i = 0; i < Rows; ++i) {
    DK_UNROLL
    for (int j = 0; j < Vectors; ++j) store(to + i * stride + j * kLanes, sums[i][j]);
  }
}

template <class Operands, int Rows, int Vectors, class Left>
DK_INLINE void multiply_rows(Index rows, const Left& left, const float* right, Index words,
                             const Product& out, Prefetcher& prefetcher) {
  if (rows == Rows)
    multiply_tile<Operands, Rows, Vectors>(left, right, words, out, prefetcher);
  else if constexpr (Rows > 1)
    multiply_rows<Operands, Rows - 1, Vectors>(rows, left, right, words, out, prefetcher);
}

// out[rows, width] (+)= left[rows, segments * words] x right[segments * words, width]
template <class Operands, int Vectors = kPanelVectors, class Left>
void multiply(Index rows, Index width, Index words, const Left& left, const float* right,
              const Product& out, Prefetcher& prefetcher) {
  if constexpr (Vectors > 1) {
    if (width < Vectors * kLanes) {
      return multiply<Operands, Vectors - 1>(rows, width, words, left, right, out, prefetcher);
    }
  }
  constexpr int kRows = lesser(12, kAccumulators / Vectors);
  // Equal tiles: a last one of a row or two would wait on its own sums.
  const int tiles = int(ceil_div(rows, kRows)), least = int(rows) / tiles,
            taller = int(rows) % tiles;
  // Short sums keep the right-hand block in L1, and round less than one long one.
  const Index block = left.segments > 1 || 4 * words <= 5 * out.block
                          ? words
                          : ceil_div(words, ceil_div(words, out.block));
  for (Index word = 0; word < words; word += block) {
    const Index count = lesser(block, words - word);
    Index row = 0;
    for (int tile = 0; tile < tiles; ++tile) {
      const Index height = least + (tile < taller);
      const Product part{out.data + row * out.stride, out.stride, out.add || word > 0};
      multiply_rows<Operands, kRows, Vectors>(height, left.at(row, word), right + word * width,
                                              count, part, prefetcher);
      row += height;
    }
  }
}

}  // namespace
}  // namespace dk
