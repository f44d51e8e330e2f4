// The CPU library's exported functions. This file is built for the baseline instruction set.
#if defined(__linux__)
#include <sys/mman.h>
#endif

#include <cstring>

#include "dispatch.h"
#include "program.h"

dk::ParallelFor dk::parallel_for = nullptr;

DK_EXPORT const char* dk_source_hash() { return DK_SOURCE_HASH; }

DK_EXPORT void dk_set_parallel_for(dk::ParallelFor function) { dk::parallel_for = function; }

// The bfloat16 build leaves such calls to the one below it, which halves its time to compile.
[[maybe_unused]] static bool multiplies_floats(dk::Operation operation, const void* call) {
  if (operation != dk::kConv && operation != dk::kConvBackward && operation != dk::kEnter &&
      operation != dk::kEnterBackward && operation != dk::kSpin) {
    return false;
  }
  dk::SpinCall start;  // as each of them starts
  std::memcpy(&start, call, sizeof start);
  return !start.bfloat16_operands;
}

// The levels are 0: baseline, 1: AVX2, 2: AVX-512, 3: AVX-512 with bfloat16.
static dk::Index run([[maybe_unused]] dk::Index level, dk::Operation operation, const void* call) {
#if defined(__x86_64__)
  if (level == 3 && !multiplies_floats(operation, call))
    return dk::run_avx512_bf16(operation, call);
  if (level >= 2) return dk::run_avx512(operation, call);
  if (level == 1) return dk::run_avx2(operation, call);
#endif
  return dk::run_baseline(operation, call);
}

// What a call needs, given one that has no workspace. It follows none of the call's pointers.
DK_EXPORT dk::Index dk_workspace_bytes(dk::Index level, dk::Operation operation, const void* call) {
  const bool needs_none =
      operation == dk::kExport || operation == dk::kSettle || operation == dk::kSpin;
  return needs_none ? 0 : run(level, operation, call);
}

// Runs a program of `count` calls. It stops at the first that does not return 0, and returns that.
DK_EXPORT dk::Index dk_run(const dk::Index* program, dk::Index count, const dk::Index* starts) {
  dk::Call calls[2];
  program = calls[0].read(program, starts);
  for (dk::Index i = 0; i < count; ++i) {
    dk::Call &call = calls[i % 2], &next = calls[1 - i % 2];
    if (i + 1 < count) {
      program = next.read(program, starts);
      if (next.operation == dk::kConv) dk::announce(next.conv, call.conv.host);
    }
    if (const dk::Index result = run(call.level, call.operation, call.words)) return result;
  }
  return 0;
}

// Whether Python's dictionaries still hold the same objects, which it does not touch: each would be
// a cache miss. `items` has each one's keys and values and then itself. `next` is PyDict_Next, and
// the caller holds the GIL.
DK_EXPORT int dk_same_items(int (*next)(void*, std::intptr_t*, void**, void**),
                            void* const* dictionaries, dk::Index count, void* const* items) {
  for (dk::Index i = 0; i < count; ++i) {
    if (i + 16 < count) __builtin_prefetch(dictionaries[i + 16]);
    std::intptr_t position = 0;
    for (void *key, *value; next(dictionaries[i], &position, &key, &value); items += 2) {
      if (items[0] != key || items[1] != value) return 0;
    }
    if (*items++ != dictionaries[i]) return 0;
  }
  return 1;
}

// Faulting a fresh tensor in, 4 KiB at a time, can take longer than computing it.
DK_EXPORT void dk_prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] dk::Index bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHuge = 2 << 20;
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t first = (start + kHuge - 1) & ~(kHuge - 1),
                       last = (start + bytes) & ~(kHuge - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}
