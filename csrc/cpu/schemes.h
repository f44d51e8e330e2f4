// The two ways to turn a convolution into matrix products.
//
// A scheme divides the pixels into items, and computes an item at kPositions positions, each a
// product of its own. `segments` is how many neighbouring rows or patches an item's sum runs over.
#pragma once

#include "winograd.h"
#include "gemm.h"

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
  Index side[3], dilation[3], taps, halo;

  Geometry(const Grid& grid, const Weight& weight)
      : depth(grid.size[0]),
        height(grid.size[1]),
        width(grid.size[2]),
        pixels(pixels_of(grid)),
        side{weight.side[0], weight.side[1], weight.side[2]},
        dilation{weight.dilation[0], weight.dilation[1], weight.dilation[2]},
        taps(side[0] * side[1] * side[2]),
        halo(offset(side[0] / 2, side[1] / 2, side[2] / 2)) {}

  // From a pixel to the one so many taps away.
  Index offset(Index z, Index y, Index x) const {
    return (z * dilation[0] * height + y * dilation[1]) * width + x * dilation[2];
  }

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
  static constexpr bool kSpreads = false;
  Index items = pixels, segments = taps;

  using Geometry::Geometry;

  Index worth_a_task(Index least) const { return least + 8 * halo; }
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
      edges[i] = (x < dilation[2]) | (x + dilation[2] >= width) << 1 | (y < dilation[1]) << 2 |
                 (y + dilation[1] >= height) << 3 | (z < dilation[0]) << 4 |
                 (z + dilation[0] >= depth) << 5;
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
          const Index first = chunk.first + offset(dz, dy, dx);
          for (Index i = 0; i < count; ++i)
            table[i] = edges[i] & outside ? rows.zeros() : rows.row(first + i);
        }
      }
    }
  }

  static DK_INLINE void expand_output(const Vec* pixels, Vec* out) { out[0] = pixels[0]; }

  // A segment's taps to its positions, and the adjoint.
  static constexpr Index kSegmentTaps = 1;
  static DK_INLINE void transform_weight(const Vec* taps, Vec* out) { out[0] = taps[0]; }
  static DK_INLINE void restore_weight(const Vec* in, Vec* taps) { taps[0] = in[0]; }
};

// Items of `Pixels` pixels along one axis. The pixels of one lie `dilation` apart, so that many
// items interleave.
template <int Pixels>
struct Interleaved {
  Index size, dilation;

  Index count() const {
    return size / (Pixels * dilation) * dilation + lesser(size % (Pixels * dilation), dilation);
  }
  Index start(Index item) const { return item * Pixels - item % dilation * (Pixels - 1); }
  Index next(Index start) const {
    return dilation == 1 || (start + 1) % dilation == 0 ? start + 1 + (Pixels - 1) * dilation
                                                        : start + 1;
  }
  // Whether the image has the pixel so many taps from an item's start.
  bool has(Index start, Index taps) const {
    return start + taps * dilation >= 0 && start + taps * dilation < size;
  }
};

// Winograd's F(2x2, 3x3) or F(2x4, 3x3): an item is two rows of `Wide` pixels, which take 16
// products instead of 36, or 24 instead of 72. A segment is a tap along the depth.
template <class OperandType, int Wide, int Chunk>
struct Winograd : Geometry {
  using Operands = OperandType;
  using Staged = float;  // values are narrowed only after their transform
  using Across = Filtering<Wide>;
  using Down = Filtering<2>;
  static constexpr int kSpan = Wide + 2;  // of a patch's row
  static constexpr Index kPositions = 4 * kSpan, kPixels = 2 * Wide, kPatch = kPositions,
                         kChunk = Chunk;
  // Whether an infinity or a NaN reaches pixels of its item that the taps do not reach.
  static constexpr bool kSpreads = Wide > 2;
  Interleaved<Wide> columns{width, dilation[2]};
  Interleaved<2> lines{height, dilation[1]};
  Index across = columns.count(), down = lines.count();
  Index items = pixels / (height * width) * down * across, segments = side[0];

  using Geometry::Geometry;

  Index worth_a_task(Index least) const { return (least + 8 * halo) / kPixels; }
  Index corner(Index item) const {
    const Index row = item / across;
    return (row / down * height + lines.start(row % down)) * width + columns.start(item % across);
  }
  Index reach() const { return offset(0, 1, Wide - 1) + 1; }  // of an item, from its corner
  Range written(Range chunk) const {
    return {corner(chunk.first), lesser(corner(chunk.last - 1) + reach(), pixels)};
  }
  Range read(Range chunk) const {
    return with_halo(corner(chunk.first), corner(chunk.last - 1) + reach());
  }
  Index ring_rows() const {
    // Interleaving moves a corner back by less than an item's reach.
    const Index moved = reach() - width - Wide;
    return lesser(Wide * kChunk + (kChunk / across + 1) * width + moved + reach() + 2 * halo,
                  pixels);
  }

  // Lists each item's pixels (-1 outside the image), and its patches' rows as
  // table[(segment * kChunk + item) * kPatch + place].
  void locate(Range chunk, const Ring& ring, const float** table, Index* places) const {
    const Ring rows = ring;
    Index x = columns.start(chunk.first % across), y = lines.start(chunk.first / across % down),
          plane = chunk.first / across / down;
    Index z = plane % depth;
    const Index line = offset(0, 1, 0), step = offset(0, 0, 1);
    for (Index i = 0; i < chunk.size(); ++i) {
      const Index first = (plane * height + y) * width + x;
      const bool has_y[4] = {lines.has(y, -1), true, lines.has(y, 1), lines.has(y, 2)};
      bool has_x[kSpan];
      for (int p = 0; p < kSpan; ++p) has_x[p] = columns.has(x, p - 1);
      for (Index p = 0; p < kPixels; ++p) {
        places[kPixels * i + p] = has_y[1 + p / Wide] && has_x[1 + p % Wide]
                                      ? first + p / Wide * line + p % Wide * step
                                      : -1;
      }
      for (Index segment = 0; segment < segments; ++segment) {
        const Index dz = segment - segments / 2;
        const bool has_z = z + dz * dilation[0] >= 0 && z + dz * dilation[0] < depth;
        const Index centre = first + offset(dz, 0, 0);
        DK_UNROLL
        for (Index p = 0; p < kPatch; ++p) {
          const Index pixel = centre + (p / kSpan - 1) * line + (p % kSpan - 1) * step;
          table[(segment * kChunk + i) * kPatch + p] =
              has_z && has_y[p / kSpan] && has_x[p % kSpan] ? rows.row(pixel) : rows.zeros();
        }
      }
      if ((x = columns.next(x)) < width) continue;
      x = 0;
      if ((y = lines.next(y)) >= height) y = 0, ++plane, z = z + 1 == depth ? 0 : z + 1;
    }
  }

  // Maps each of `Rows` rows from In to Out values, and then each column.
  template <int Rows, int In, int Out, auto AlongRow, auto AlongColumn>
  static DK_INLINE void both_axes(const Vec* in, Vec* out) {
    Vec half[Rows * Out];
    DK_UNROLL
    for (int row = 0; row < Rows; ++row) AlongRow(in + row * In, half + row * Out, 1);
    DK_UNROLL
    for (int column = 0; column < Out; ++column) AlongColumn(half + column, out + column, Out);
  }

  static DK_INLINE void expand_output(const Vec* pixels, Vec* out) {
    both_axes<2, Wide, kSpan, Across::expand_output, Down::expand_output>(pixels, out);
  }

  static constexpr Index kSegmentTaps = 9;

  static DK_INLINE void transform_weight(const Vec* taps, Vec* out) {
    both_axes<3, 3, kSpan, Across::weight, Down::weight>(taps, out);
  }

  static DK_INLINE void restore_weight(const Vec* in, Vec* taps) {
    both_axes<4, kSpan, 3, Across::restore_weight, Down::restore_weight>(in, taps);
  }

  // out[position * pitch + c] = the transform of the patch's columns [first, first + count).
  static DK_NOINLINE void transform_rows(const float* const* patch, Index first, Index count,
                                         typename Operands::Element* out, Index pitch) {
    for (Index c = 0; c < count; c += kLanes) {
      Vec d[kPatch], v[kPositions];
      DK_UNROLL
      for (int p = 0; p < kPatch; ++p) d[p] = load(patch[p] + first + c);
      both_axes<4, kSpan, kSpan, Across::input, Down::input>(d, v);
      DK_UNROLL
      for (int p = 0; p < kPositions; ++p) store(out + p * pitch + c, v[p]);
    }
  }

  // Turns products[position * pitch + item * width + c] into a tile's rows, and drops the places
  // outside the image from `places` into `pixels`. Returns the number of rows.
  static Index collect(const float* products, Index pitch, Index count, Index width,
                       const Index* places, float* tile, Index* pixels) {
    Index rows = 0;
    for (Index i = 0; i < count; ++i, places += kPixels) {
      float* to[kPixels];
      for (Index p = 0; p < kPixels; ++p) {
        to[p] = tile + (places[p] < 0 ? kPixels * count : rows) * width;  // a spare row
        pixels[rows] = places[p];
        rows += places[p] >= 0;
      }
      for (Index c = 0; c < width; c += kLanes) {
        Vec m[kPositions], y[kPixels];
        DK_UNROLL
        for (int p = 0; p < kPositions; ++p) m[p] = load(products + p * pitch + i * width + c);
        both_axes<4, kSpan, Wide, Across::output, Down::output>(m, y);
        DK_UNROLL
        for (int p = 0; p < kPixels; ++p) store(to[p] + c, y[p]);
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
