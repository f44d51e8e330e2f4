// Built once for each instruction set, with DK_RUN naming that build's function.
#include <type_traits>

#include "conv_backward.h"
#include "conv_forward.h"
#include "layout.h"
#include "pool.h"

namespace dk {
namespace {

template <template <class> class Kernel, class Call>
Index convolve(const Call& call, const Image* image = nullptr) {
  const Index *side = call.weight.side, *size = call.grid.size;
  const bool square = side[1] == 3 && side[2] == 3 && size[1] > 1 && size[2] > 1;
#if defined(__AVX512BF16__)
  if constexpr (std::is_same_v<Call, ConvCall>) {
    // Narrowing transformed operands rounds about 1.7 times as much as narrowing plain ones.
    if (call.bfloat16_operands && square && call.rough)
      return Kernel<Winograd<Bfloat16Operands>>::run(call, image);
  }
  if (call.bfloat16_operands) return Kernel<Direct<Bfloat16Operands>>::run(call, image);
#endif
  if (square) return Kernel<Winograd<FloatOperands>>::run(call, image);
  return Kernel<Direct<FloatOperands>>::run(call, image);
}

template <template <class> class Kernel, class Call>
Index enter(const Call& call) {
  return convolve<Kernel>(call.conv, &call.image);
}

// Multiplies in registers on every thread, and returns the FLOPs: the peak that kernels are held
// to.
template <class Operands>
Index spin(Index threads) {
  constexpr Index kRounds = 1 << 22;
  parallel(threads, [](Index) {
    volatile float opaque = 0.001f;
    Vec sums[kAccumulators];
    const Vec a = splat(opaque), b = splat(opaque);
    DK_UNROLL
    for (int i = 0; i < kAccumulators; ++i) sums[i] = splat(opaque);
    for (Index round = 0; round < kRounds; ++round) {
      DK_UNROLL
      for (int i = 0; i < kAccumulators; ++i) sums[i] = Operands::accumulate(sums[i], a, b);
    }
    DK_UNROLL
    for (int i = 0; i < kAccumulators; ++i) opaque = sums[i][0];
  });
  return threads * kRounds * kAccumulators * kLanes * Operands::kPack * 2;
}

Index spin(const SpinCall& call) {
#if defined(__AVX512BF16__)
  if (call.bfloat16_operands) return spin<Bfloat16Operands>(call.host.threads);
#endif
  return spin<FloatOperands>(call.host.threads);
}

template <class Call>
Call unpack(const void* packed) {
  Call call;
  std::memcpy(&call, packed, sizeof call);
  return call;
}

}  // namespace

Index DK_RUN(Operation operation, const void* call) {
  FlushDenormals flush;
  switch (operation) {
    case kAppend:
      return append(unpack<AppendCall>(call));
    case kExport:
      return export_features(unpack<ExportCall>(call));
    case kConv:
      return convolve<ConvForward>(unpack<ConvCall>(call));
    case kConvBackward:
      return convolve<ConvBackward>(unpack<ConvBackwardCall>(call));
    case kEnter:
      return enter<ConvForward>(unpack<EnterCall>(call));
    case kEnterBackward:
      return enter<ConvBackward>(unpack<EnterBackwardCall>(call));
    case kPool:
      return pool(unpack<PoolCall>(call));
    case kPoolBackward:
      return pool_backward(unpack<PoolBackwardCall>(call));
    case kSpin:
      return spin(unpack<SpinCall>(call));
    case kSettle:
      return settle(unpack<SettleCall>(call));
  }
  return 0;
}

}  // namespace dk
