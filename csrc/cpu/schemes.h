// The two ways to turn a convolution into matrix products.
//
// A scheme divides the pixels into items, and computes an item at kPositions positions, each a
// product of its own. `segments` is how many neighbouring rows or patches an item's sum runs over.
#pragma once

#include "multiply.h"

namespace dk {
namespace {

// The latest rows of a matrix, converted once each and kept while neighbours still read them.
class Ring {
 public:
  Ring(Arena& arena, Index capacity, Index words)
      : capacity_(capacity),
        stride_(scratch_stride(words)),
        rows_(arena.take<float>((capacity + 1) * stride_)) {}

  void clear() {
    std::memset(rows_ + capacity_ * stride_, 0, stride_ * sizeof(float));
    next_ = 0, origin_ = 0;
  }

  // Makes `wanted` available, calling fill(pixels, first row) for new ones. Ranges only move
  // forward.
  template <class Fill>
  DK_INLINE void cover(Range wanted, Fill fill) {
    if (next_ <= wanted.first) next_ = origin_ = wanted.first;
    while (wanted.first - origin_ >= capacity_) origin_ += capacity_;
    while (next_ < wanted.last) {
      const Index end = lesser(wanted.last, next_ + capacity_ - (next_ - origin_) % capacity_);
      fill(Range{next_, end}, row(next_));
      next_ = end;
    }
  }

  DK_INLINE float* row(Index pixel) const {
    const Index slot = pixel - origin_;
    return rows_ + (slot >= capacity_ ? slot - capacity_ : slot) * stride_;
  }

  const float* zeros() const { return rows_ + capacity_ * stride_; }
  Index stride() const { return stride_; }

 private:
  Index capacity_, stride_;
  float* rows_;
  Index origin_ = 0, next_ = 0;
};

struct Geometry {
  Index depth, height, width, pixels;
  Index side[3], taps, halo;

  Geometry(const Grid& grid, const Weight& weight)
      : depth(grid.size[0]),
        height(grid.size[1]),
        width(grid.size[2]),
        pixels(pixels_of(grid)),
        side{weight.side[0], weight.side[1], weight.side[2]},
        taps(side[0] * side[1] * side[2]),
        halo((side[0] / 2 * height + side[1] / 2) * width + side[2] / 2) {}

  Range with_halo(Index first, Index last) const {
    return {greater(first - halo, 0), lesser(last + halo, pixels)};
  }
};

// An item is a pixel, and a segment is a tap.
template <class OperandType>
struct Direct : Geometry {
  using Operands = OperandType;
  using Staged = typename Operands::Element;  // what the ring holds
  static constexpr Index kPositions = 1, kPixels = 1, kPatch = 1, kChunk = 96;
  Index items = pixels, segments = taps;

  using Geometry::Geometry;

  Index worth_a_task(Index chunks) const { return chunks * kChunk + 8 * halo; }
  Range written(Range chunk) const { return chunk; }
  Range read(Range chunk) const { return with_halo(chunk.first, chunk.last); }
  Index ring_rows() const { return lesser(kChunk + 2 * halo, pixels); }

  // Lists the chunk's pixels, and their neighbours' rows as table[segment * kChunk + item].
  void locate(Range chunk, const Ring& ring, const float** table, Index* places) const {
    const Index count = chunk.size();
    for (Index i = 0; i < count; ++i) places[i] = chunk.first + i;
    if (!table) return;
    unsigned char edges[kChunk] = {};  // two bits an axis: first, last
    Index x = chunk.first % width, y = chunk.first / width % height,
          z = chunk.first / width / height % depth;
    for (Index i = 0; taps > 1 && i < count; ++i) {
      edges[i] = (x == 0) | (x == width - 1) << 1 | (y == 0) << 2 | (y == height - 1) << 3 |
                 (z == 0) << 4 | (z == depth - 1) << 5;
      if (++x < width) continue;
      x = 0;
      if (++y == height) y = 0, z = z + 1 == depth ? 0 : z + 1;
    }
    const Ring rows = ring;
    for (Index dz = -(side[0] / 2); dz <= side[0] / 2; ++dz) {
      for (Index dy = -(side[1] / 2); dy <= side[1] / 2; ++dy) {
        for (Index dx = -(side[2] / 2); dx <= side[2] / 2; ++dx, table += kChunk) {
          const int outside = (dx < 0) | (dx > 0) << 1 | (dy < 0) << 2 | (dy > 0) << 3 |
                              (dz < 0) << 4 | (dz > 0) << 5;
          const Index first = chunk.first + (dz * height + dy) * width + dx;
          for (Index i = 0; i < count; ++i)
            table[i] = edges[i] & outside ? rows.zeros() : rows.row(first + i);
        }
      }
    }
  }

  // A segment's taps to its positions, and the adjoint.
  static constexpr Index kSegmentTaps = 1;
  static DK_INLINE void transform_weight(const Vec* taps, Vec* out) { out[0] = taps[0]; }
  static DK_INLINE void restore_weight(const Vec* in, Vec* taps) { taps[0] = in[0]; }
};

// Winograd's F(2x2, 3x3): an item is 2x2 pixels, computed from 4x4 with 16 products instead of 36.
// A segment is a tap along the depth.
template <class OperandType>
struct Winograd : Geometry {
  using Operands = OperandType;
  using Staged = float;  // values are narrowed only after their transform
  static constexpr Index kPositions = 16, kPixels = 4, kPatch = 16, kChunk = 24;
  Index across = ceil_div(width, 2), down = ceil_div(height, 2);
  Index items = pixels / (height * width) * down * across, segments = side[0];

  using Geometry::Geometry;

  Index worth_a_task(Index chunks) const { return chunks * kChunk + 2 * halo; }
  Index corner(Index item) const {
    const Index row = item / across;
    return (row / down * height + row % down * 2) * width + item % across * 2;
  }
  Range written(Range chunk) const {
    return {corner(chunk.first), lesser(corner(chunk.last - 1) + width + 2, pixels)};
  }
  Range read(Range chunk) const {
    return with_halo(corner(chunk.first), corner(chunk.last - 1) + width + 2);
  }
  Index ring_rows() const {
    return lesser(2 * kChunk + (kChunk / across + 2) * width + 2 + 2 * halo, pixels);
  }

  // Lists each item's four pixels (-1 outside the image), and its patches' rows as
  // table[(segment * kChunk + item) * 16 + place].
  void locate(Range chunk, const Ring& ring, const float** table, Index* places) const {
    const Ring rows = ring;
    Index x = chunk.first % across * 2, y = chunk.first / across % down * 2,
          plane = chunk.first / across / down;
    Index z = plane % depth;
    for (Index i = 0; i < chunk.size(); ++i) {
      const Index first = (plane * height + y) * width + x;
      const bool has_x[4] = {x > 0, true, x + 1 < width, x + 2 < width};
      const bool has_y[4] = {y > 0, true, y + 1 < height, y + 2 < height};
      for (Index p = 0; p < 4; ++p) {
        places[4 * i + p] =
            has_y[1 + p / 2] && has_x[1 + p % 2] ? first + p / 2 * width + p % 2 : -1;
      }
      for (Index segment = 0; segment < segments; ++segment) {
        const Index dz = segment - segments / 2;
        const bool has_z = z + dz >= 0 && z + dz < depth;
        DK_UNROLL
        for (Index p = 0; p < 16; ++p) {
          const Index pixel = first + (dz * height + p / 4 - 1) * width + p % 4 - 1;
          table[(segment * kChunk + i) * 16 + p] =
              has_z && has_y[p / 4] && has_x[p % 4] ? rows.row(pixel) : rows.zeros();
        }
      }
      if ((x += 2) < width) continue;
      x = 0;
      if ((y += 2) >= height) y = 0, ++plane, z = z + 1 == depth ? 0 : z + 1;
    }
  }

  // Applies a map from In to Out values along both axes of a square.
  template <int In, int Out, class Map>
  static DK_INLINE void both_axes(const Vec* in, Vec* out, Map map) {
    Vec half[In * Out];
    DK_UNROLL
    for (int row = 0; row < In; ++row) map(in + row * In, half + row * Out, 1);
    DK_UNROLL
    for (int column = 0; column < Out; ++column) map(half + column, out + column, Out);
  }

  static DK_INLINE void transform_input(const Vec* patch, Vec* out) {
    both_axes<4, 4>(patch, out, [](const Vec* d, Vec* v, int s) DK_LAMBDA {
      v[0] = d[0] - d[2 * s], v[s] = d[s] + d[2 * s], v[2 * s] = d[2 * s] - d[s],
      v[3 * s] = d[3 * s] - d[s];
    });
  }

  static DK_INLINE void transform_output(const Vec* in, Vec* pixels) {
    both_axes<4, 2>(in, pixels, [](const Vec* m, Vec* y, int s) DK_LAMBDA {
      y[0] = m[0] + (m[s] + m[2 * s]), y[s] = (m[s] - m[2 * s]) + m[3 * s];
    });
  }

  // The adjoint of transform_output.
  static DK_INLINE void expand_output(const Vec* pixels, Vec* out) {
    both_axes<2, 4>(pixels, out, [](const Vec* y, Vec* m, int s) DK_LAMBDA {
      m[0] = y[0], m[s] = y[0] + y[s], m[2 * s] = y[0] - y[s], m[3 * s] = y[s];
    });
  }

  static constexpr Index kSegmentTaps = 9;

  static DK_INLINE void transform_weight(const Vec* taps, Vec* out) {
    both_axes<3, 4>(taps, out, [](const Vec* g, Vec* u, int s) DK_LAMBDA {
      const Vec ends = g[0] + g[2 * s];
      u[0] = g[0], u[s] = (ends + g[s]) * 0.5f, u[2 * s] = (ends - g[s]) * 0.5f,
      u[3 * s] = g[2 * s];
    });
  }

  static DK_INLINE void restore_weight(const Vec* in, Vec* taps) {
    both_axes<4, 3>(in, taps, [](const Vec* u, Vec* g, int s) DK_LAMBDA {
      const Vec middle = (u[s] + u[2 * s]) * 0.5f;
      g[0] = u[0] + middle, g[s] = (u[s] - u[2 * s]) * 0.5f, g[2 * s] = middle + u[3 * s];
    });
  }

  // out[position * pitch + c] = the transform of the patch's columns [first, first + count).
  static DK_NOINLINE void transform_rows(const float* const* patch, Index first, Index count,
                                         typename Operands::Element* out, Index pitch) {
    for (Index c = 0; c < count; c += kLanes) {
      Vec d[16], v[16];
      DK_UNROLL
      for (int p = 0; p < 16; ++p) d[p] = load(patch[p] + first + c);
      transform_input(d, v);
      DK_UNROLL
      for (int p = 0; p < 16; ++p) store(out + p * pitch + c, v[p]);
    }
  }

  // Turns products[position * pitch + item * width + c] into a tile's rows, and drops the places
  // outside the image from `places` into `pixels`. Returns the number of rows.
  static Index collect(const float* products, Index pitch, Index count, Index width,
                       const Index* places, float* tile, Index* pixels) {
    Index rows = 0;
    for (Index i = 0; i < count; ++i) {
      float* to[4];
      for (Index p = 0; p < 4; ++p) {
        to[p] = tile + (places[4 * i + p] < 0 ? 4 * kChunk : rows) * width;  // a spare row
        pixels[rows] = places[4 * i + p];
        rows += places[4 * i + p] >= 0;
      }
      for (Index c = 0; c < width; c += kLanes) {
        Vec m[16], y[4];
        DK_UNROLL
        for (int p = 0; p < 16; ++p) m[p] = load(products + p * pitch + i * width + c);
        transform_output(m, y);
        DK_UNROLL
        for (int p = 0; p < 4; ++p) store(to[p] + c, y[p]);
      }
    }
    return rows;
  }
};

// The next chunk of a task's items. Chunks are equal, so that none is too short to be efficient.
inline Range chunk_after(Index first, Index last, Index most) {
  return {first,
          first < last ? first + ceil_div(last - first, ceil_div(last - first, most)) : first};
}

}  // namespace
}  // namespace dk
