// Runs csrc/cuda's kernels on the CPU: a thread for each CUDA thread, and one block at a time.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <barrier>
#include <cstring>
#include <thread>
#include <vector>

#undef __shared__
#undef __launch_bounds__
#define __shared__ static
#define __launch_bounds__(threads)

static thread_local struct {
  unsigned x, y;
} threadIdx, blockIdx;
static std::barrier<> block_barrier(256);
static void __syncthreads() { block_barrier.arrive_and_wait(); }

#include "../../csrc/cuda/layout.cuh"

DK_EXPORT void emulate(dk::Operation operation, const void* packed) {
  dk::Copy copy;
  std::memcpy(&copy, packed, sizeof copy);
  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread < dk::kTile * dk::kWarps; ++thread) {
    threads.emplace_back([=] {
      threadIdx = {thread % dk::kTile, thread / dk::kTile};
      for (blockIdx.x = 0; blockIdx.x < dk::blocks_for(copy); ++blockIdx.x) {
        dk::kernel_for(operation, copy.matrix.dtype)(copy);
        __syncthreads();
      }
    });
  }
}
