// Copies between features of any layout and the buffer's columns.
#pragma once

#include "norm.h"

namespace dk {
namespace {

// A cache line of each of kLanes rows or channels: more streams than the hardware follows.
template <class T>
DK_INLINE void prefetch_block(const T* data, Index offset, Index stride) {
  DK_UNROLL
  for (int i = 0; i < kLanes; ++i)
    prefetch(std::uintptr_t(data) + (offset + i * stride) * sizeof(T));
}

// Copies features into a matrix, and takes their moments in the same pass.
inline Index append(const AppendCall& call) {
  constexpr Index kMostRows = 512;
  const Features features = call.features;
  const Index channels = call.out.columns, stride = scratch_stride(channels);
  // Planar features are read a channel at a time, and short runs of one would defeat prefetching.
  const bool planar = features.pixel_stride == 1 && features.channel_stride != 1;
  const bool is_matrix =
      features.channel_stride == 1 && features.dtype == call.out.dtype &&
      (features.batch == 1 || features.batch_stride == features.pixels * features.pixel_stride);
  const Index height = planar ? greater(32, lesser(kMostRows, 65536 / stride)) : 32;
  const Split split(call.host.threads, features.batch * features.pixels, 1, 0, 0);
  Arena arena(call.host);
  Tally* tallies = arena.take_each<Tally>(split.tasks(), channels);
  const Floats* tiles = arena.take_each<Floats>(split.tasks(), (height + kLanes) * stride);
  if (!arena.fits()) return arena.used();

  parallel(split.tasks(), [&](Index task) {
    float* tile = tiles[task].data;
    const Range rows = split.rows_of(task);
    tallies[task].clear({0, channels});
    for (Index first = rows.first, count; first < rows.last; first += count) {
      count = lesser(height, rows.last - first);
      if (is_matrix) {
        const Matrix from{features.data, features.pixel_stride, channels, features.dtype};
        for (Index row = first + height; row < first + 2 * height; ++row) prefetch_row(from, row);
        typed(from.data, from.dtype, [&]<class T>(T* data) {
          tallies[task].write(MatrixRows<T>{data, from.stride, first, count}, {0, channels},
                              static_cast<T*>(call.out.data), call.out.stride, call.moments.mean);
        });
        continue;
      }
      typed(features.data, features.dtype, [&](auto* data) {
        for (Index done = 0, run; done < count; done += run) {  // a run stays within one image
          const Index image = (first + done) / features.pixels,
                      pixel = (first + done) % features.pixels;
          const auto* from = data + image * features.batch_stride + pixel * features.pixel_stride;
          float* to = tile + done * stride;
          run = lesser(count - done, features.pixels - pixel);
          if (planar) {
            for_vectors(0, channels, [&](Index c, int n) {
              const Index next = c + kLanes < channels ? (c + kLanes) * features.channel_stride
                                 : pixel + run < features.pixels ? run
                                                                 : features.batch_stride - pixel;
              for_vectors(0, run, [&](Index row, int m) {
                Vec block[kLanes];
                prefetch_block(from, next + row, features.channel_stride);
                load_transposed(from + c * features.channel_stride + row, features.channel_stride,
                                n, m, block);
                for (int i = 0; i < kLanes; ++i) store(to + (row + i) * stride + c, block[i]);
              });
            });
            continue;
          }
          for (Index row = 0; row < run; ++row) {
            for_vectors(0, channels, [&](Index c, int n) DK_LAMBDA {
              store(to + row * stride + c,
                    gather(from + row * features.pixel_stride + c * features.channel_stride,
                           features.channel_stride, n));
            });
          }
        }
      });
      Index pixels[kMostRows];
      for (Index i = 0; i < count; ++i) pixels[i] = first + i;
      tallies[task].write({tile, stride, pixels, count, 0}, {0, channels}, call.out,
                          call.moments.mean != nullptr);
    }
  });
  if (call.moments.mean) Tally::finish(tallies, split.tasks(), {0, channels}, call.moments);
  return 0;
}

// The transpose of append, into features of the matrix's dtype.
inline Index export_features(const ExportCall& call) {
  constexpr Index kRows = 256;
  const Features features = call.features;
  const Index per_image = ceil_div(features.pixels, kRows), runs = features.batch * per_image;
  const Index tasks = lesser(call.host.threads, runs);
  parallel(tasks, [&](Index task) {
    typed(call.x.data, call.x.dtype, [&]<class T>(T* x) {
      const Range own = share(runs, task, tasks);
      for (Index run = own.first; run < own.last; ++run) {
        const Index image = run / per_image, first = run % per_image * kRows;
        T* to = static_cast<T*>(features.data) + image * features.batch_stride;
        for_vectors(0, call.x.columns, [&](Index c, int n) {
          for_vectors(first, lesser(first + kRows, features.pixels), [&](Index pixel, auto m) {
            Vec block[kLanes];
            const Index at = (image * features.pixels + pixel) * call.x.stride + c;
            if (c + kLanes < call.x.columns) {
              prefetch_block(x, at + 64 / sizeof(T), call.x.stride);
              prefetch_block(to, (c + kLanes) * features.channel_stride + pixel,
                             features.channel_stride);
            }
            load_transposed(x + at, call.x.stride, m, n, block);
            for (int i = 0; i < n; ++i)
              store(to + (c + i) * features.channel_stride + pixel, block[i], m);
          });
        });
      }
    });
  });
  return 0;
}

}  // namespace
}  // namespace dk
