// The C interface of the native libraries. It mirrors dense_kernels/kernels/protocol.py, which
// says what each value means. Python validates and allocates everything, and packs these structs
// in kernels/interface.py: every field is eight bytes wide, so there is no padding.
#pragma once

#include <cstdint>

#if defined(_WIN32)
#define DK_EXPORT extern "C" __declspec(dllexport)
#else
#define DK_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace dk {

using Index = std::int64_t;

enum Dtype : Index { kFloat32, kBfloat16, kFloat16 };

struct Matrix {
  void* data;
  Index stride, columns;
  Dtype dtype;
};

// [batch, channels, pixels], with any strides.
struct Features {
  void* data;
  Dtype dtype;
  Index batch, pixels;
  Index batch_stride, channel_stride, pixel_stride;
};

struct Vector {
  const void* data;
  Dtype dtype;
};

struct Grid {
  Index batch, size[3];
};

struct Window {
  Index maximum, size[3], stride[3], padding[3];
};

// [outputs, inputs, taps] or, if channels_last, [outputs, taps, inputs].
struct Weight {
  void* data;
  Dtype dtype;
  Index channels_last, side[3], dilation[3];
};

// Features with any strides, and the windows in which a convolution reads them.
struct Image {
  const void* data;
  Dtype dtype;
  Index channels, size[3];
  Index batch_stride, channel_stride, stride[3];
  Window window;
};

// In the next three, a null first pointer stands for Python's None.
struct Moments {
  float *mean, *var;
};

struct Norm {
  Vector mean, var, gamma, beta;
  double eps;
  double slope;  // of the activation below zero: 0 for a ReLU, and 1 for none
};

struct Correction {
  float *offset, *slope;
  const float* mean;
};

struct Gradient {
  Matrix partial, values;
  Correction correction;
};

struct Sink {
  Matrix partial;
  Index accumulate;
  float *dgamma, *dbeta;
  Correction correction;
};

// What every CPU call starts with.
struct Host {
  char* workspace;
  Index workspace_bytes, threads;
  // Weights that the next call starts with, and that this one may prefetch. Python gives none.
  Matrix upcoming;
  Index upcoming_rows;
};

struct AppendCall {
  Host host;
  Features features;
  Matrix out;  // null data: only the moments are wanted
  Moments moments;
};

struct ExportCall {
  Host host;
  Matrix x;
  Features features;  // pixel_stride is 1
};

// What a convolution's call is for. Only the first follows the pointers to x and out.
enum Purpose : Index {
  kConvolve,
  kMeasurePacked,  // returns the bytes of `packed`, plus a number under 64 that names their layout
  kPack,           // fills `packed`
  kCountBusiest,   // returns the busiest thread's share of the work, in millionths
};

// A norm's table and then the weights, in the form in which the products read them.
struct Packed {
  float* data;
  Index bytes;
};

struct ConvCall {
  Host host;
  Index bfloat16_operands;
  Matrix x;
  Norm norm;
  Weight weight;
  Grid grid;
  Matrix out;
  Moments moments;
  Index after_bottleneck;
  Packed packed;  // null data: the call packs for itself
  Purpose purpose;
};

struct ConvBackwardCall {
  Host host;
  Index bfloat16_operands;
  Matrix x;
  Norm norm;
  Weight weight;
  Grid grid;
  Gradient dy;
  Sink sink;
  void* dweight;  // laid out as the weight
  Index after_bottleneck;
};

// In these two, the convolution is pointwise, and its `x` has no data: the image's windows are its
// rows. Neither has a norm or a sink.
struct EnterCall {
  ConvCall conv;
  Image image;
};

struct EnterBackwardCall {
  ConvBackwardCall conv;
  Image image;
};

struct PoolCall {
  Host host;
  Matrix x;
  Norm norm;
  Grid grid;
  Window window;
  Matrix pooled;
  std::uint8_t* argmax;  // contiguous
};

struct PoolBackwardCall {
  PoolCall forward;  // `pooled` holds the gradient
  Sink sink;
};

struct ActivateCall {
  Host host;
  Index rows;
  Matrix x;
  Norm norm;
  Matrix out;
};

struct ActivateBackwardCall {
  ActivateCall forward;  // `out` holds the gradient at first
  Sink sink;
};

struct SettleCall {
  Host host;
  Index rows;
  Gradient gradient;
  Matrix out;
};

struct SpinCall {
  Host host;
  Index bfloat16_operands;
};

enum Operation : Index {
  kAppend,
  kExport,
  kConv,
  kConvBackward,
  kEnter,
  kEnterBackward,
  kPool,
  kPoolBackward,
  kActivate,
  kActivateBackward,
  kSettle,
  kSpin
};

}  // namespace dk
