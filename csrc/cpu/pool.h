// pool(relu(bn(x))), by average or maximum, and its backward pass.
#pragma once

#include "norm.h"

namespace dk {
namespace {

inline Grid pooled_grid(const Grid& grid, const Window& window) {
  Grid pooled = grid;
  for (int axis = 0; axis < 3; ++axis) {
    pooled.size[axis] =
        (grid.size[axis] + 2 * window.padding[axis] - window.size[axis]) / window.stride[axis] + 1;
  }
  return pooled;
}

// Calls body(row, z, y, x) for the box of pixels in one image.
template <class Body>
DK_INLINE void for_box(const Range* box, const Grid& grid, Index image, Body body) {
  for (Index z = box[0].first; z < box[0].last; ++z) {
    for (Index y = box[1].first; y < box[1].last; ++y) {
      const Index row = ((image * grid.size[0] + z) * grid.size[1] + y) * grid.size[2];
      for (Index x = box[2].first; x < box[2].last; ++x) body(row + x, z, y, x);
    }
  }
}

DK_INLINE Ints mirror_negatives(Ints bits) { return bits ^ ((bits >> 31) & INT32_MAX); }

// Integers that order as the floats do, with NaN on top, and that compare faster.
DK_INLINE Ints rank(Vec x, bool may_be_negative) {
  const Ints magnitude = (Ints)x & INT32_MAX;
  return may_be_negative ? (x < 0 ? mirror_negatives((Ints)x) : magnitude) : magnitude;
}

// Pools one group of columns for some rows of the output.
template <bool Maximum, class Columns, class T>
DK_NOINLINE void pool_group(const PoolCall& call, const Activation activation, const Columns group,
                            const T* values, Range rows) {
  const Window window = call.window;
  const Grid grid = call.grid, pooled = pooled_grid(grid, window);
  const Index stride = call.x.stride;
  const float volume = float(window.size[0] * window.size[1] * window.size[2]);
  Affine affine[group.kSize];
  group.each([&](int v, Index c, auto) DK_LAMBDA { affine[v] = activation.at(c); });
  // Windows walk along several lines at once, which the hardware does not foresee.
  const Index ahead = 2 * rows.size() * window.stride[2] * stride * sizeof(T);
  const auto activated = [&](Index pixel, int v, Index c, auto n) DK_LAMBDA {
    const T* from = values + pixel * stride + c;
    prefetch(std::uintptr_t(from) + ahead);
    return activation.rectify(affine[v](load(from, n)));
  };
  Cursor cursor(pooled.size, rows.first);
  for (Index row = rows.first; row < rows.last; ++row, cursor.step()) {
    Index corner[3];
    Range box[3];
    DK_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      corner[axis] = cursor.at[axis] * window.stride[axis] - window.padding[axis];
      box[axis] = {greater(corner[axis], 0),
                   lesser(corner[axis] + window.size[axis], grid.size[axis])};
    }
    Vec result[group.kSize] = {};
    if constexpr (Maximum) {
      Ints best[group.kSize], argmax[group.kSize] = {};
      group.each([&](int v, Index, auto) DK_LAMBDA { best[v] = Ints{} + INT32_MIN; });
      for_box(box, grid, cursor.image, [&](Index pixel, Index z, Index y, Index x) DK_LAMBDA {
        const Ints place =
            Ints{} + int(((z - corner[0]) * window.size[1] + y - corner[1]) * window.size[2] + x -
                         corner[2]);
        group.each([&](int v, Index c, auto n) DK_LAMBDA {
          const Ints value = rank(activated(pixel, v, c, n), activation.leaks());
          argmax[v] = value > best[v] ? place : argmax[v];
          best[v] = value > best[v] ? value : best[v];
        });
      });
      group.each([&](int v, Index c, auto n) DK_LAMBDA {
        result[v] = (Vec)mirror_negatives(best[v]);
        if (call.argmax)
          write_lanes(call.argmax + row * call.x.columns + c,
                      __builtin_convertvector(argmax[v], Bytes), n);
      });
    } else {
      Vec lost[group.kSize] = {};  // Kahan's: the head's window is a whole image
      for_box(box, grid, cursor.image, [&](Index pixel, Index, Index, Index) DK_LAMBDA {
        group.each([&](int v, Index c, auto n) DK_LAMBDA {
          const Vec term = activated(pixel, v, c, n) - lost[v], sum = result[v] + term;
          if (volume > 8) lost[v] = sum < __builtin_inff() ? (sum - result[v]) - term : Vec{};
          result[v] = sum;
        });
      });
      group.each([&](int v, Index, auto) DK_LAMBDA { result[v] /= volume; });
    }
    typed(call.pooled.data, call.pooled.dtype, [&](auto* out) DK_LAMBDA {
      group.each([&](int v, Index c, auto n)
                     DK_LAMBDA { store(out + row * call.pooled.stride + c, result[v], n); });
    });
  }
}

inline Index pool(const PoolCall& call) {
  const Index channels = call.x.columns;
  const Split split(call.host.threads, pixels_of(pooled_grid(call.grid, call.window)),
                    ceil_div(channels, kPanel), 1, 0);
  Arena arena(call.host);
  Activation activation(arena, call.norm, channels);
  if (!arena.fits()) return arena.used();
  activation.prepare();

  // Few rows at a time, so that wide ones are still read in the order in which they lie.
  const Index step = greater(4, 1024 / channels);
  parallel(split.tasks(), [&](Index task) {
    const Range rows = split.rows_of(task), panels = split.panels_of(task);
    typed(call.x.data, call.x.dtype, [&](auto* values) {
      for (Index first = rows.first; first < rows.last; first += step) {
        const Range some{first, lesser(first + step, rows.last)};
        for_groups(panels.first * kPanel, lesser(panels.last * kPanel, channels), [&](auto group) {
          if (call.window.maximum)
            pool_group<true>(call, activation, group, values, some);
          else
            pool_group<false>(call, activation, group, values, some);
        });
      }
    });
  });
  return 0;
}

inline Index pool_backward(const PoolBackwardCall& backward) {
  constexpr Index kRows = 32;
  const PoolCall& call = backward.forward;
  const Window window = call.window;
  const Grid grid = call.grid, pooled = pooled_grid(grid, window);
  const Index channels = call.x.columns, stride = scratch_stride(channels);
  const float share_of_each = 1 / float(window.size[0] * window.size[1] * window.size[2]);
  const Split split(call.host.threads, pixels_of(grid), 1, 0, 0);
  Arena arena(call.host);
  Activation activation(arena, call.norm, channels);
  NormBackward* norm_backwards = arena.take_each<NormBackward>(split.tasks(), channels);
  const Floats* tiles = arena.take_each<Floats>(split.tasks(), kRows * stride);
  Range* covering[3];  // for each axis and coordinate, the windows that hold it
  for (int axis = 0; axis < 3; ++axis) covering[axis] = arena.take<Range>(grid.size[axis]);
  if (!arena.fits()) return arena.used();
  activation.prepare();
  for (int axis = 0; axis < 3; ++axis) {
    for (Index at = 0; at < grid.size[axis]; ++at) {
      const Index padded = at + window.padding[axis], step = window.stride[axis];
      covering[axis][at] = {ceil_div(greater(padded - window.size[axis] + 1, 0), step),
                            lesser(padded / step + 1, pooled.size[axis])};
    }
  }

  parallel(split.tasks(), [&](Index task) {
    const Range rows = split.rows_of(task);
    float* tile = tiles[task].data;
    Cursor cursor(grid.size, rows.first);
    norm_backwards[task].clear();
    for (Index first = rows.first; first < rows.last; first += kRows) {
      const Index count = lesser(kRows, rows.last - first);
      Index pixels[kRows];
      typed(call.pooled.data, call.pooled.dtype, [&](auto* dy) {
        for (Index i = 0; i < count; ++i, cursor.step()) {
          const Index* at = cursor.at;
          const Range box[] = {covering[0][at[0]], covering[1][at[1]], covering[2][at[2]]};
          float* g = tile + i * stride;
          pixels[i] = first + i;
          for (Index c = 0; c < channels; c += kLanes) store(g + c, Vec{});
          for_box(box, pooled, cursor.image, [&](Index row, Index z, Index y, Index x) DK_LAMBDA {
            const auto within = [&](int axis, Index index) {
              return at[axis] + window.padding[axis] - index * window.stride[axis];
            };
            const int place =
                int((within(0, z) * window.size[1] + within(1, y)) * window.size[2] + within(2, x));
            const auto* from = dy + row * call.pooled.stride;
            const std::uint8_t* argmax = window.maximum ? call.argmax + row * channels : nullptr;
            for_vectors(0, channels, [&](Index c, auto n) DK_LAMBDA {
              const Vec upstream = load(from + c, n);
              if (argmax)
                store(g + c, load(g + c) + (zero_extend(read_lanes<Bytes>(argmax + c, n)) == place
                                                ? upstream
                                                : Vec{}));
              else
                store(g + c, upstream * share_of_each);
            });
          });
          prefetch_row(call.x, first + i);
          prefetch_row(backward.sink.partial, first + i);
        }
      });
      norm_backwards[task].write({tile, stride, pixels, count, 0}, {0, channels}, call.x,
                                 activation, backward.sink);
    }
  });
  NormBackward::finish(norm_backwards, split.tasks(), {0, channels}, pixels_of(grid), activation,
                       backward.sink);
  return 0;
}

}  // namespace
}  // namespace dk
