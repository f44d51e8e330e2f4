// The one matrix product that every convolution reduces to, on operands that are in the cache.
#pragma once

#include "tasks.h"

namespace dk {
namespace {

constexpr Index kPanel = kPanelVectors * kLanes;

// Right-hand operands are stored as panels of up to kPanel columns, each contiguous.
struct Panel {
  Index first, last, width;  // `width` counts the padding to whole vectors

  Panel(Index index, Index columns)
      : first(index * kPanel), last(lesser(first + kPanel, columns)),
        width(round_up(last - first, kLanes)) {}
};

// Fetches what the next step will read, a little after each tile of this step's products.
class Prefetcher {
 public:
  // `work` is the step's number of tile rows times terms times columns.
  explicit Prefetcher(Index work) : work_(greater(work, 1)) {}

  void add(const Matrix& matrix, Range rows, Range columns) {
    if (rows.size() <= 0 || !matrix.data) return;
    const Index size = size_of(matrix.dtype);
    const char* first = static_cast<const char*>(matrix.data) + (rows.first * matrix.stride + columns.first) * size;
    regions_[count_++] = {first, matrix.stride * size, columns.size() * size, rows.size()};
    // A tenth early, so that the last lines arrive in time.
    rate_ += 1.1f * float(rows.size() * columns.size() * size) / float(work_);
  }

  DK_INLINE void advance(Index work) {
    if (current_ == count_) return;
    for (owed_ += rate_ * float(work); owed_ > 0 && current_ < count_;) {
      Region& region = regions_[current_];
      for (Index at = 0; at < region.bytes; at += 64) __builtin_prefetch(region.row + at, 0, 2);
      __builtin_prefetch(region.row + region.bytes - 1, 0, 2);
      owed_ -= float(region.bytes);
      if (--region.rows) region.row += region.stride;
      else ++current_;
    }
  }

 private:
  struct Region {
    const char* row;
    Index stride, bytes, rows;
  } regions_[4];
  int count_ = 0, current_ = 0;
  Index work_;
  float rate_ = 0, owed_ = 0;
};

// Left-hand operands. Each gives word `k` of row `i` in a segment of the sum.

// Rows anywhere in memory: table[segment * pitch + i].
struct Gathered {
  const float* const* table;
  Index pitch, segments, offset = 0;

  Gathered at(Index row, Index word) const { return {table + row, pitch, segments, word}; }
  Gathered segment(Index index) const { return {table + index * pitch, pitch, 1}; }
  DK_INLINE const float* row(Index segment, int i) const { return table[segment * pitch + i] + offset; }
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
};

template <class Operands, int Rows, int Vectors, class Left>
DK_NOINLINE void multiply_tile(const Left& left, const float* right, Index words,
                                             const Product& out) {
  Vec sums[Rows][Vectors];
  DK_UNROLL for (int i = 0; i < Rows; ++i) {
    DK_UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] = Vec{};
  }
  const Index step = left.step();
  Index segment = 0;
  do {
    // Counting up to zero leaves just enough registers for twelve rows.
    const float* rows[Rows];
    DK_UNROLL for (int i = 0; i < Rows; ++i) rows[i] = left.row(segment, i) + words * step;
    Index k = -words;
    do {
      Vec b[Vectors];
      DK_UNROLL for (int j = 0; j < Vectors; ++j) b[j] = load(right + j * kLanes);
      DK_UNROLL for (int i = 0; i < Rows; ++i) {
        const Vec a = splat(rows[i][k * step]);
        DK_UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] = Operands::accumulate(sums[i][j], a, b[j]);
      }
      right += Vectors * kLanes;
    } while (++k != 0);
  } while (++segment < left.segments);

  float* to = out.data;
  const Index stride = out.stride;
  if (out.add) {
    DK_UNROLL for (int i = 0; i < Rows; ++i) {
      DK_UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] += load(to + i * stride + j * kLanes);
    }
  }
  DK_UNROLL for (int i = 0; i < Rows; ++i) {
    DK_UNROLL for (int j = 0; j < Vectors; ++j) store(to + i * stride + j * kLanes, sums[i][j]);
  }
}

template <class Operands, int Rows, int Vectors, class Left>
DK_INLINE void multiply_rows(Index rows, const Left& left, const float* right, Index words,
                             const Product& out) {
  if (rows == Rows) multiply_tile<Operands, Rows, Vectors>(left, right, words, out);
  else if constexpr (Rows > 1) multiply_rows<Operands, Rows - 1, Vectors>(rows, left, right, words, out);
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
  const int tiles = int(ceil_div(rows, kRows)), least = int(rows) / tiles, taller = int(rows) % tiles;
  // Short sums keep the right-hand block in L1, and round less than one long one.
  const Index block = left.segments > 1 || words <= 160 ? words : ceil_div(words, ceil_div(words, 128));
  for (Index word = 0; word < words; word += block) {
    const Index count = lesser(block, words - word);
    Index row = 0;
    for (int tile = 0; tile < tiles; ++tile) {
      const Index height = least + (tile < taller);
      const Product part{out.data + row * out.stride, out.stride, out.add || word > 0};
      multiply_rows<Operands, kRows, Vectors>(height, left.at(row, word), right + word * width, count, part);
      prefetcher.advance(height * count * left.segments * width);
      row += height;
    }
  }
}

}  // namespace
}  // namespace dk
