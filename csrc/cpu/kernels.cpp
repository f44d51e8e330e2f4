// Built once for each instruction set, with DK_RUN naming that build's function.
#include "activate.h"
#include "conv_backward.h"
#include "conv_forward.h"
#include "layout.h"
#include "pool.h"
#include "pointwise_forward.h"
#if defined(__AVX512F__)
#include "sparse_backward.h"
#endif

namespace dk {
namespace {

template <class Call>
bool is_pointwise(const Call& call) {
  return call.weight.side[0] * call.weight.side[1] * call.weight.side[2] == 1;
}

template <class Call>
bool is_square(const Call& call) {
  const Index *side = call.weight.side, *size = call.grid.size;
  return side[1] == 3 && side[2] == 3 && size[1] > call.weight.dilation[1] &&
         size[2] > call.weight.dilation[2];
}

#if defined(__AVX512BF16__)
// Narrowing Winograd's transformed operands rounds about 1.7 times as much as narrowing plain ones,
// so it is used only after a bottleneck.
Index conv(const ConvCall& call, const Image* image = nullptr) {
  if (is_pointwise(call) && !image) return PointwiseForward<Bfloat16Operands>::run(call, nullptr);
  if (is_square(call) && call.after_bottleneck)
    return ConvForward<Winograd<Bfloat16Operands, 2, 24>>::run(call, image);
  return ConvForward<Direct<Bfloat16Operands>>::run(call, image);
}

Index conv_backward(const ConvBackwardCall& call, const Image* image = nullptr) {
  if (is_square(call) && call.after_bottleneck)
    return ConvBackward<Winograd<Bfloat16Operands, 2, 48>>::run(call, image);
  return ConvBackward<Direct<Bfloat16Operands>>::run(call, image);
}
#else
// Whether items of four columns pay for their larger weights and for the columns past the edge. The
// batch has no say, so that an image's result does not depend on it. With few channels, stock's
// sums are so short that the accuracy rule leaves no room for the transforms' rounding.
template <class Call>
bool is_wide(const Call& call) {
  const Index* size = call.grid.size;
  return size[2] >= greater(16, 7 * call.weight.dilation[2]) &&
         size[0] * size[1] * size[2] >= 256 && call.x.columns >= 16;
}

Index conv(const ConvCall& call, const Image* image = nullptr) {
  if (is_pointwise(call) && !image) {
#if defined(__AVX512F__)
    // Threads with few rows do better to divide the weights. The sums are the same, bit for bit.
    if (suits_sparse(call, call.out.columns) && pixels_of(call.grid) >= 16 * call.host.threads)
      return PointwiseForward<FloatOperands, true>::run(call, nullptr);
#endif
    return PointwiseForward<FloatOperands>::run(call, nullptr);
  }
  if (!is_square(call)) return ConvForward<Direct<FloatOperands>>::run(call, image);
  using Narrow = ConvForward<Winograd<FloatOperands, 2, 24>>;
  using Wide = ConvForward<Winograd<FloatOperands, 4, 12>>;
  if (is_wide(call)) {
    ConvCall unpacked = call;
    unpacked.packed = {};
    const Index result = Wide::run(call, image);
    if (call.purpose == kConvolve && !call.host.workspace)
      return greater(result, Narrow::run(unpacked, image));
    return result == kSpread ? Narrow::run(unpacked, image) : result;
  }
  return Narrow::run(call, image);
}

Index conv_backward(const ConvBackwardCall& call, const Image* image = nullptr) {
#if defined(__AVX512F__)
  if (is_pointwise(call) && call.dweight && suits_sparse(call, call.dy.partial.columns))
    return SparseBackward::run(call);
#endif
  if (!is_square(call)) return ConvBackward<Direct<FloatOperands>>::run(call, image);
  using Narrow = ConvBackward<Winograd<FloatOperands, 2, 48>>;
  using Wide = ConvBackward<Winograd<FloatOperands, 4, 24>>;
  // In 3D, stock rounds too little.
  if (!is_wide(call) || pixels_of(call.grid) < 2048 || call.weight.side[0] > 1)
    return Narrow::run(call, image);
  // Batch statistics spread a NaN to every pixel in any case.
  if (call.sink.correction.offset || call.dy.correction.offset) return Wide::run(call, image);
  if (!call.host.workspace) return greater(Wide::run(call, image), Narrow::run(call, image));
  const bool finite = is_finite(call.dy.partial, pixels_of(call.grid), call.host.threads);
  return finite ? Wide::run(call, image) : Narrow::run(call, image);
}
#endif

Index enter(const EnterCall& call) { return conv(call.conv, &call.image); }
Index enter(const EnterBackwardCall& call) { return conv_backward(call.conv, &call.image); }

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
  return spin<Bfloat16Operands>(call.host.threads);
#else
  return spin<FloatOperands>(call.host.threads);
#endif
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
      return conv(unpack<ConvCall>(call));
    case kConvBackward:
      return conv_backward(unpack<ConvBackwardCall>(call));
    case kEnter:
      return enter(unpack<EnterCall>(call));
    case kEnterBackward:
      return enter(unpack<EnterBackwardCall>(call));
    case kPool:
      return pool(unpack<PoolCall>(call));
    case kPoolBackward:
      return pool_backward(unpack<PoolBackwardCall>(call));
    case kActivate:
      return activate(unpack<ActivateCall>(call));
    case kActivateBackward:
      return activate_backward(unpack<ActivateBackwardCall>(call));
    case kSpin:
      return spin(unpack<SpinCall>(call));
    case kSettle:
      return settle(unpack<SettleCall>(call));
  }
  return 0;
}

}  // namespace dk
