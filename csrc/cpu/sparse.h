// Products that skip what a ReLU has zeroed, which is half of all activations or more.
//
// A whole row of outputs stays in registers. Each active term costs one row of the other operand,
// read from a block that stays in L1, and a bit mask leads from one such term to the next.
#pragma once

#include <type_traits>

#include "gemm.h"
#include "norm.h"

namespace dk {
namespace {

using Mask = std::uint64_t;
constexpr int kMaskBits = 64, kMaskVectors = kMaskBits / kLanes;

// Fewer sums would wait on each other, and more would not fit in the registers.
constexpr int kLeastVectors = 5, kMostVectors = 12;

// Whether a pointwise call has a ReLU, and rows of outputs that the registers hold.
template <class Call>
bool suits_sparse(const Call& call, Index outputs) {
  const Index vectors = ceil_div(outputs, kLanes);
  return call.x.dtype == kFloat32 && call.norm.mean.data && call.norm.slope == 0 &&
         vectors >= kLeastVectors && vectors <= kMostVectors;
}

// Calls body with the number of vectors in `width` as a constant.
template <int Vectors = kMostVectors, class Body>
DK_INLINE void with_vectors(Index width, Body body) {
  if (width == Vectors * kLanes)
    body(std::integral_constant<int, Vectors>{});
  else if constexpr (Vectors > kLeastVectors)
    with_vectors<Vectors - 1>(width, body);
}

inline Mask first_bits(Index count) { return count < kMaskBits ? (Mask{1} << count) - 1 : ~Mask{}; }

// The terms that no zero may skip: all of a block with an infinity or a NaN in it, since zero times
// those is NaN, and otherwise none.
inline Mask unskippable(const float* block, Index rows, Index width, Index stride) {
  return is_finite(block, rows, width, stride) ? 0 : first_bits(rows);
}

template <int Vectors>
DK_INLINE void join(float* to, Vec* sums, bool add) {
  if (add) {
    DK_UNROLL
    for (int j = 0; j < Vectors; ++j) sums[j] += load(to + j * kLanes);
  }
  DK_UNROLL
  for (int j = 0; j < Vectors; ++j) store(to + j * kLanes, sums[j]);
}

// The operand that stays in L1: up to kMaskBits rows, and those of them that may not be skipped.
struct Block {
  const float* rows;
  Mask always;
};

// out[rows, width] (+)= relu(bn(x[rows, columns])) x weights[columns, width]
// It prefetches as many rows of a block of x from `ahead`.
template <int Vectors, class Columns>
DK_NOINLINE void multiply_active(const float* x, Index stride, Index rows, const Columns columns,
                                 const Activation& activation, const Block weights,
                                 const Product out, Prefetcher& prefetcher, std::uintptr_t ahead) {
  Affine affine[columns.kSize];
  columns.each([&](int v, Index c, auto) DK_LAMBDA { affine[v] = activation.at(c); });
  alignas(64) float values[2][kMaskBits];
  const auto activate = [&](Index row) DK_LAMBDA {
    Mask active = weights.always;
    columns.each([&](int v, Index c, auto n) DK_LAMBDA {
      const Vec value = relu(affine[v](load(x + row * stride + c, n)));
      store(values[row & 1] + v * kLanes, value);
      active |= nonzero(value) << v * kLanes;
    });
    DK_UNROLL
    for (int v = 0; v < kMaskVectors; ++v)
      prefetch(ahead + (row * stride + v * kLanes) * sizeof *x);
    return active;
  };
  const Index fetched = prefetcher.per_step(rows);
  // With masks a row ahead, the core has recovered from a loop's unforeseen end before it runs dry.
  Mask next = activate(0);
  for (Index row = 0; row < rows; ++row) {
    Mask active = next;
    if (row + 1 < rows) next = activate(row + 1);
    prefetcher.fetch(fetched);
    const float* own = in_register(values[row & 1]);
    Vec sums[Vectors] = {};
    for (; active; active &= active - 1) {
      const Mask k = lowest_bit(active);
      const Vec a = splat(own[k]);
      const float* weight = in_register(weights.rows + k * Vectors * kLanes);
      DK_UNROLL
      for (int j = 0; j < Vectors; ++j)
        sums[j] = multiply_add(a, load(weight + j * kLanes), sums[j]);
    }
    join<Vectors>(out.data + row * out.stride, sums, out.add);
  }
}

}  // namespace
}  // namespace dk
