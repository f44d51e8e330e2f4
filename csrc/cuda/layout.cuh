// Copies between features of any layout and the buffer's columns, through shared-memory tiles.
//
// A block has kTile x kWarps threads. It owns kTile channels and a run of rows, which it takes
// kTile at a time. Threads run along whichever axis is contiguous on each side of the tile.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../interface.h"

namespace dk {

constexpr int kTile = 32, kWarps = 8;

struct Copy {
  Features features;
  Matrix matrix;  // of the features' dtype
  Index rows_per_block;
};

struct Share {
  Index first_channel, first_row, last_row;

  __device__ explicit Share(const Copy& copy) {
    const Index across = (copy.matrix.columns + kTile - 1) / kTile,
                rows = copy.features.batch * copy.features.pixels;
    first_channel = blockIdx.x % across * kTile;
    first_row = blockIdx.x / across * copy.rows_per_block;
    last_row = first_row + copy.rows_per_block < rows ? first_row + copy.rows_per_block : rows;
  }
};

// Calls move(tile row, tile column, offset in the features) for this thread's part of a tile.
template <class Move>
__device__ void for_features(const Copy& copy, const Share& share, Index row, Move move) {
  const Features& features = copy.features;
  const bool along_channels = features.channel_stride == 1;
  const auto offset_of = [&](Index at) {
    return at / features.pixels * features.batch_stride +
           at % features.pixels * features.pixel_stride;
  };
  const Index own = offset_of(row + threadIdx.x);
  const bool evenly_spaced = features.batch_stride == features.pixels * features.pixel_stride;
  for (int other = threadIdx.y; other < kTile; other += kWarps) {
    const int r = along_channels ? other : threadIdx.x, c = along_channels ? threadIdx.x : other;
    if (row + r >= share.last_row || share.first_channel + c >= copy.matrix.columns) continue;
    const Index pixel = !along_channels ? own
                        : evenly_spaced ? (row + r) * features.pixel_stride
                                        : offset_of(row + r);
    move(r, c, pixel + (share.first_channel + c) * features.channel_stride);
  }
}

template <class T>
__global__ void __launch_bounds__(kTile* kWarps) append_kernel(const Copy copy) {
  __shared__ float tile[kTile][kTile + 1];  // the extra column spreads a column over the banks
  const Share share(copy);
  const T* features = static_cast<const T*>(copy.features.data);
  const Index channel = share.first_channel + threadIdx.x;
  for (Index row = share.first_row; row < share.last_row; row += kTile) {
    for_features(copy, share, row,
                 [&](int r, int c, Index at) { tile[r][c] = float(features[at]); });
    __syncthreads();
    for (int r = threadIdx.y;
         channel < copy.matrix.columns && r < kTile && row + r < share.last_row; r += kWarps) {
      static_cast<T*>(copy.matrix.data)[(row + r) * copy.matrix.stride + channel] =
          T(tile[r][threadIdx.x]);
    }
    __syncthreads();
  }
}

template <class T>
__global__ void __launch_bounds__(kTile* kWarps) export_kernel(const Copy copy) {
  __shared__ float tile[kTile][kTile + 1];
  const Share share(copy);
  T* features = static_cast<T*>(copy.features.data);
  const Index channel = share.first_channel + threadIdx.x;
  for (Index row = share.first_row; row < share.last_row; row += kTile) {
    for (int r = threadIdx.y;
         channel < copy.matrix.columns && r < kTile && row + r < share.last_row; r += kWarps) {
      tile[r][threadIdx.x] =
          float(static_cast<const T*>(copy.matrix.data)[(row + r) * copy.matrix.stride + channel]);
    }
    __syncthreads();
    for_features(copy, share, row, [&](int r, int c, Index at) { features[at] = T(tile[r][c]); });
    __syncthreads();
  }
}

using CopyKernel = void (*)(Copy);

inline CopyKernel kernel_for(Operation operation, Dtype dtype) {
  const CopyKernel appends[] = {append_kernel<float>, append_kernel<__nv_bfloat16>,
                                append_kernel<__half>};
  const CopyKernel exports[] = {export_kernel<float>, export_kernel<__nv_bfloat16>,
                                export_kernel<__half>};
  return (operation == kAppend ? appends : exports)[dtype];
}

inline Index blocks_for(const Copy& copy) {
  const Index rows = copy.features.batch * copy.features.pixels;
  return (rows + copy.rows_per_block - 1) / copy.rows_per_block *
         ((copy.matrix.columns + kTile - 1) / kTile);
}

}  // namespace dk
