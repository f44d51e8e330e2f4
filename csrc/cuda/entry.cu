// The CUDA library's exported functions. Each returns null, or what went wrong.
#include <cuda_runtime.h>

#include <cstring>

#include "layout.cuh"

namespace {

const char* describe(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace

DK_EXPORT const char* dk_source_hash() { return DK_SOURCE_HASH; }

// Whether the driver is new enough, and the binary has code for this device.
DK_EXPORT const char* dk_probe(int device) {
  if (const char* error = describe(cudaSetDevice(device))) return error;
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, dk::append_kernel<float>);
  cudaGetLastError();  // or the next launch would report it
  return describe(error);
}

// Python has made `device` current; this library's own copy of the runtime is told so too.
DK_EXPORT const char* dk_copy(dk::Operation operation, const void* packed, int device,
                              void* stream) {
  if (const char* error = describe(cudaSetDevice(device))) return error;
  dk::Copy copy;
  std::memcpy(&copy, packed, sizeof copy);
  const dk::CopyKernel kernel = dk::kernel_for(operation, copy.matrix.dtype);
  kernel<<<unsigned(dk::blocks_for(copy)), dim3(dk::kTile, dk::kWarps), 0,
           static_cast<cudaStream_t>(stream)>>>(copy);
  return describe(cudaGetLastError());
}
