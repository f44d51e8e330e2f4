// What the entry point and each instruction set's build of the kernels know of each other.
#pragma once

#include "../interface.h"

namespace dk {

// PyTorch's torch_parallel_for.
using ParallelFor = std::int32_t (*)(Index first, Index last, Index grain,
                                     void (*body)(Index, Index, void*), void* context);
extern ParallelFor parallel_for;

// Each returns 0 or, having done nothing, the bytes of workspace that it needs.
Index run_baseline(Operation operation, const void* call);
Index run_avx2(Operation operation, const void* call);
Index run_avx512(Operation operation, const void* call);
Index run_avx512_bf16(Operation operation, const void* call);

}  // namespace dk
