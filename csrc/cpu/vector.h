// A portable vector of floats. This is the only file that knows about instruction sets.
#pragma once

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../interface.h"

#define DK_INLINE inline __attribute__((always_inline))
#define DK_NOINLINE __attribute__((noinline))
#define DK_UNROLL _Pragma("GCC unroll 24")
#define DK_LAMBDA __attribute__((always_inline))

// Each instruction set's build of these headers must keep its own copy of every function.
namespace dk {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24, kPanelVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12, kPanelVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 20, kPanelVectors = 4;
#else
constexpr int kLanes = 4, kAccumulators = 10, kPanelVectors = 2;
#endif

constexpr Index kPanel = kPanelVectors * kLanes;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef std::uint8_t Bytes __attribute__((vector_size(kLanes)));

// A Vec's lanes in double precision.
struct Doubles {
  typedef double Half __attribute__((vector_size(4 * kLanes)));
  Half half[2];
};

struct Bfloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
constexpr Index greater(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Into L2. The address is an integer because it may lie past the end of its tensor.
DK_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

DK_INLINE Vec splat(float x) { return x - Vec{}; }

// Explicit, so that forward and backward round a ReLU's input alike whatever the compiler fuses.
DK_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

DK_INLINE Doubles widened(Vec v) {
#if defined(__AVX512F__)
  return {
      {_mm512_cvtps_pd(_mm512_castps512_ps256(v)), _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1))}};
#elif defined(__AVX2__)
  return {
      {_mm256_cvtps_pd(_mm256_castps256_ps128(v)), _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1))}};
#elif defined(__x86_64__)
  return {{_mm_cvtps_pd(v), _mm_cvtps_pd(_mm_movehl_ps(v, v))}};
#else
  return {{Doubles::Half{v[0], v[1]}, Doubles::Half{v[2], v[3]}}};
#endif
}

DK_INLINE double lane(const Doubles* all, Index at) {
  return reinterpret_cast<const double*>(all)[at];
}

// NaN passes, as in PyTorch.
DK_INLINE Vec relu(Vec x) {
#if defined(__AVX512F__)
  return _mm512_max_ps(Vec{}, x);
#elif defined(__AVX2__)
  return _mm256_max_ps(Vec{}, x);
#elif defined(__x86_64__)
  return _mm_max_ps(Vec{}, x);
#else
  return x < 0 ? Vec{} : x;
#endif
}

// A lane count that is known to be kLanes; any other count is an int.
struct Full {
  constexpr operator int() const { return kLanes; }
};

DK_INLINE Ints first_lanes(int count) {
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes < count;
}

template <class V>
DK_INLINE V read_lanes(const void* from, Full) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
DK_INLINE V read_lanes(const void* from, int count) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(V) == 64) return (V)_mm512_maskz_loadu_ps(mask, from);
  if constexpr (sizeof(V) == 32) return (V)_mm256_maskz_loadu_epi16(mask, from);
  if constexpr (sizeof(V) == 16) return (V)_mm_maskz_loadu_epi8(mask, from);
#else
#if defined(__AVX2__)
  const int* words = static_cast<const int*>(from);
  if constexpr (sizeof(V) == 32)
    return (V)_mm256_maskload_epi32(words, (__m256i)first_lanes(count));
  if constexpr (sizeof(V) == 16) {
    if (count % 2 == 0)
      return (V)_mm_maskload_epi32(words, _mm256_castsi256_si128((__m256i)first_lanes(count / 2)));
  }
#endif
  V v{};
  std::memcpy(&v, from, count * sizeof v[0]);
  return v;
#endif
}

template <class V>
DK_INLINE void write_lanes(void* to, V v, Full) {
  std::memcpy(to, &v, sizeof v);
}

template <class V>
DK_INLINE void write_lanes(void* to, V v, int count) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(V) == 64) _mm512_mask_storeu_ps(to, mask, (__m512)v);
  if constexpr (sizeof(V) == 32) _mm256_mask_storeu_epi16(to, mask, (__m256i)v);
  if constexpr (sizeof(V) == 16) _mm_mask_storeu_epi8(to, mask, (__m128i)v);
#else
  // Half a vector is the usual remainder, and AVX2's masked stores are slow on AMD's cores.
  if (count == kLanes)
    std::memcpy(to, &v, sizeof v);
  else if (count == kLanes / 2)
    std::memcpy(to, &v, sizeof v / 2);
  else
    std::memcpy(to, &v, count * sizeof v[0]);
#endif
}

// GCC splits these two conversions into halves when it is left to itself.
DK_INLINE Bits zero_extend(Shorts v) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)v);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)v);
#else
  return __builtin_convertvector(v, Bits);
#endif
}

DK_INLINE Ints zero_extend(Bytes v) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepu8_epi32((__m128i)v);
#else
  return __builtin_convertvector(v, Ints);
#endif
}

DK_INLINE Shorts upper_halves(Bits v) {
#if defined(__x86_64__) && !defined(__AVX2__)
  return (Shorts)_mm_cvtsi128_si64(_mm_packs_epi32((__m128i)((Ints)v >> 16), __m128i{}));
#else
  return __builtin_convertvector(v >> 16, Shorts);
#endif
}

// How a storage type converts to and from floats, rounding to nearest even.
template <class T>
struct Format;

template <>
struct Format<float> {
  using Packed = Vec;
  static DK_INLINE Vec widen(Vec v) { return v; }
  static DK_INLINE Vec narrow(Vec v) { return v; }
};

template <>
struct Format<Bfloat16> {
  using Packed = Shorts;
  static DK_INLINE Vec widen(Shorts v) {
#if defined(__x86_64__) && !defined(__AVX2__)
    return (Vec)_mm_unpacklo_epi16(__m128i{}, _mm_cvtsi64_si128((long long)v));
#else
    return (Vec)(zero_extend(v) << 16);
#endif
  }
  static DK_INLINE Shorts narrow(Vec v) {
#if defined(__AVX512BF16__)
    return (Shorts)_mm512_cvtneps_pbh(v);
#else
    const Bits bits = (Bits)v, rounded = bits + 0x7fff + ((bits >> 16) & 1);
    return upper_halves(rounded | (Bits)(v != v));
#endif
  }
};

template <>
struct Format<Float16> {
  using Packed = Shorts;
#if defined(__AVX512F__)
  static DK_INLINE Vec widen(Shorts v) { return _mm512_cvtph_ps((__m256i)v); }
  static DK_INLINE Shorts narrow(Vec v) { return (Shorts)_mm512_cvtps_ph(v, 0); }
#elif defined(__AVX2__)
  static DK_INLINE Vec widen(Shorts v) { return _mm256_cvtph_ps((__m128i)v); }
  static DK_INLINE Shorts narrow(Vec v) { return (Shorts)_mm256_cvtps_ph(v, 0); }
#else
  static DK_INLINE Vec widen(Shorts v) {
    const Bits bits = zero_extend(v), magnitude = bits & 0x7fff;
    const Bits normal = (magnitude << 13) + (112u << 23);
    const Bits tiny = (Bits)(__builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f);
    const Bits finite = magnitude < 0x400 ? tiny : normal;
    return (Vec)((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (bits & 0x8000) << 16);
  }
  static DK_INLINE Shorts narrow(Vec v) {
    const Bits magnitude = (Bits)v & 0x7fffffff;
    const Bits normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // Floats near one half are 2^-24 apart, as float16's subnormals are.
    const Bits tiny = (Bits)((Vec)magnitude + 0.5f) - 0x3f000000;
    const Bits beyond = v == v ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
    const Bits finite = magnitude < (113u << 23) ? tiny : normal;
    const Bits sign = ((Bits)v >> 16) & 0x8000;
    return __builtin_convertvector((magnitude >= (143u << 23) ? beyond : finite) | sign, Shorts);
  }
#endif
};

// Lanes past `count` read as zero and are not written.
template <class T, class Count = Full>
DK_INLINE Vec load(const T* from, Count count = {}) {
  return Format<T>::widen(read_lanes<typename Format<T>::Packed>(from, count));
}

template <class T, class Count = Full>
DK_INLINE void store(T* to, Vec v, Count count = {}) {
  write_lanes(to, Format<T>::narrow(v), count);
}

// Calls body(column, count) for each vector of the columns [first, last).
template <class Body>
DK_INLINE void for_vectors(Index first, Index last, Body body) {
  for (; first + kLanes <= last; first += kLanes) body(first, Full{});
  if (first < last) body(first, int(last - first));
}

// Adjacent vectors of columns, few enough for their constants and sums to stay in registers.
template <int Size, class Count>
struct Group {
  static constexpr int kSize = Size;
  Index first;
  Count last_count;

  // Calls body(vector, column, count) for each.
  template <class Body>
  DK_INLINE void each(Body body) const {
    DK_UNROLL
    for (int v = 0; v < Size - 1; ++v) body(v, first + v * kLanes, Full{});
    body(Size - 1, first + (Size - 1) * kLanes, last_count);
  }
};

// A group whose size the compiler does not know, for bodies too long to copy for each size.
struct AnyGroup {
  static constexpr int kSize = kPanelVectors;
  Index first, last;

  template <class Body>
  DK_INLINE void each(Body body) const {
    for_vectors(first, last,
                [&](Index c, auto count) DK_LAMBDA { body(int(c - first) / kLanes, c, count); });
  }
};

// Calls body(group) for groups that cover the columns [first, last).
template <int Size = kPanelVectors, class Body>
DK_INLINE void for_groups(Index first, Index last, Body body) {
  if constexpr (Size == kPanelVectors) {
    for (; first + Size * kLanes <= last; first += Size * kLanes)
      body(Group<Size, Full>{first, {}});
  }
  const Index rest = last - first - (Size - 1) * kLanes;
  if (rest > 0)
    body(Group<Size, int>{first, int(rest)});
  else if constexpr (Size > 1)
    for_groups<Size - 1>(first, last, body);
}

// Calls body with `data` as a pointer to its storage type.
template <class Body>
DK_INLINE void typed(const void* data, Dtype dtype, Body body) {
  void* raw = const_cast<void*>(data);
  if (dtype == kFloat32)
    body(static_cast<float*>(raw));
  else if (dtype == kBfloat16)
    body(static_cast<Bfloat16*>(raw));
  else
    body(static_cast<Float16*>(raw));
}

constexpr Index size_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

DK_INLINE void prefetch_row(const Matrix& matrix, Index row) {
  const Index size = size_of(matrix.dtype);
  for (Index at = 0; at < matrix.columns * size; at += 64)
    prefetch(std::uintptr_t(matrix.data) + row * matrix.stride * size + at);
}

template <class T>
DK_INLINE Vec gather(const T* from, Index stride, int count) {
  if (stride == 1) return load(from, count);
  T lanes[kLanes] = {};
  for (int i = 0; i < count; ++i) lanes[i] = from[i * stride];
  return load(lanes);
}

template <class T>
DK_INLINE void scatter(T* to, Index stride, Vec v, int count) {
  if (stride == 1) return store(to, v, count);
  T lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i * stride] = lanes[i];
}

template <int Half>
DK_INLINE Vec zip(Vec a, Vec b) {
  constexpr int h = Half * kLanes / 2, n = kLanes;
#if defined(__AVX512F__)
#define DK_ZIP_ORDER                                                                       \
  h, h + n, h + 1, h + 1 + n, h + 2, h + 2 + n, h + 3, h + 3 + n, h + 4, h + 4 + n, h + 5, \
      h + 5 + n, h + 6, h + 6 + n, h + 7, h + 7 + n
#elif defined(__AVX2__)
#define DK_ZIP_ORDER h, h + n, h + 1, h + 1 + n, h + 2, h + 2 + n, h + 3, h + 3 + n
#else
#define DK_ZIP_ORDER h, h + n, h + 1, h + 1 + n
#endif
#if defined(__clang__)
  return __builtin_shufflevector(a, b, DK_ZIP_ORDER);
#else
  return __builtin_shuffle(a, b, Ints{DK_ZIP_ORDER});
#endif
}

DK_INLINE void transpose(Vec* block) {
  Vec zipped[kLanes];
  DK_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    DK_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(block[i], block[i + kLanes / 2]);
      zipped[2 * i + 1] = zip<1>(block[i], block[i + kLanes / 2]);
    }
    DK_UNROLL
    for (int i = 0; i < kLanes; ++i) block[i] = zipped[i];
  }
}

// block[j][i] = from[i * stride + j] for i < rows and j < columns, and zero elsewhere.
template <class T>
DK_INLINE void load_transposed(const T* from, Index stride, int rows, int columns, Vec* block) {
  Vec a[kLanes];
  if (rows == kLanes && columns == kLanes) {
    DK_UNROLL
    for (int i = 0; i < kLanes; ++i) a[i] = load(from + i * stride);
  } else {
    DK_UNROLL
    for (int i = 0; i < kLanes; ++i) a[i] = i < rows ? load(from + i * stride, columns) : Vec{};
  }
  transpose(a);
  DK_UNROLL
  for (int i = 0; i < kLanes; ++i) block[i] = a[i];
}

// A bit for each lane that is not zero; NaN is not.
DK_INLINE std::uint64_t nonzero(Vec v) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(v, Vec{}, _CMP_NEQ_UQ);
#else
  std::uint64_t mask = 0;
  for (int i = 0; i < kLanes; ++i) mask |= (v[i] != 0) << i;
  return mask;
#endif
}

DK_INLINE std::uint64_t lowest_bit(std::uint64_t mask) {
#if defined(__BMI__)
  return _tzcnt_u64(mask);  // which GCC knows to need no sign extension
#else
  return __builtin_ctzll(mask);
#endif
}

// Keeps the compiler from indexing by a second register.
DK_INLINE const float* in_register(const float* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

#if defined(__AVX512F__)
// Keeps the compiler from loading a value again for each use.
DK_INLINE Vec in_register(Vec v) {
  asm("" : "+v"(v));
  return v;
}

// Consecutive values from `from` in the lanes that `mask` names, and zero in the others.
DK_INLINE Vec expand(const float* from, std::uint16_t mask) {
  return _mm512_maskz_expand_ps(mask, load(from));
}

// Lane i is the sum of the lanes of all[i].
DK_INLINE Vec lane_sums(const Vec* all) {
  Vec a[8], b[4], c[2];
  DK_UNROLL
  for (int i = 0; i < 8; ++i) {
    const Vec x = all[2 * i], y = all[2 * i + 1];
    a[i] = _mm512_unpacklo_ps(x, y) + _mm512_unpackhi_ps(x, y);
  }
  DK_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Vec x = a[2 * i], y = a[2 * i + 1];
    b[i] = _mm512_shuffle_ps(x, y, 0x44) + _mm512_shuffle_ps(x, y, 0xee);
  }
  const auto quarters = [](Vec x, Vec y) DK_LAMBDA {
    return _mm512_shuffle_f32x4(x, y, 0x88) + _mm512_shuffle_f32x4(x, y, 0xdd);
  };
  c[0] = quarters(b[0], b[1]), c[1] = quarters(b[2], b[3]);
  return quarters(c[0], c[1]);
}

#endif

// The operands of a product are 32-bit words, each with kPack consecutive terms of its sum.
// `word` takes a term from each of kPack vectors, and `consecutive` takes them in the lanes' order.
struct FloatOperands {
  using Element = float;
  static constexpr int kPack = 1;
  static DK_INLINE Vec word(const Vec* terms) { return terms[0]; }
  static DK_INLINE Vec consecutive(const Vec* terms) { return terms[0]; }
  static DK_INLINE Vec accumulate(Vec sum, Vec a, Vec b) { return multiply_add(a, b, sum); }
};

#if defined(__AVX512BF16__)
struct Bfloat16Operands {
  using Element = Bfloat16;
  static constexpr int kPack = 2;
  static DK_INLINE Vec word(const Vec* terms) { return interleave((__m512i)consecutive(terms)); }
  static DK_INLINE Vec consecutive(const Vec* terms) {
    return (Vec)_mm512_cvtne2ps_pbh(terms[1], terms[0]);
  }
  static DK_INLINE Vec word(Shorts first, Shorts second) {
    return interleave(
        _mm512_inserti64x4(_mm512_castsi256_si512((__m256i)first), (__m256i)second, 1));
  }
  static DK_INLINE Vec interleave(__m512i halves) {
    typedef std::uint16_t Order __attribute__((vector_size(64)));
    const Order order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                         8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (Vec)_mm512_permutexvar_epi16((__m512i)order, halves);
  }
  static DK_INLINE Vec accumulate(Vec sum, Vec a, Vec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
};
#endif

// Trained weights hold denormal numbers, which are a hundred times slower on many cores.
class FlushDenormals {
 public:
#if defined(__x86_64__)
  explicit FlushDenormals(bool flush = true) : mode_(_mm_getcsr()) {
    _mm_setcsr(flush ? mode_ | 0x8040 : mode_ & ~0x8040u);
  }
  ~FlushDenormals() { _mm_setcsr(mode_); }

 private:
  unsigned mode_;
#else
  explicit FlushDenormals(bool = true) {}  // other architectures compute them at full speed
#endif
};

}  // namespace
}  // namespace dk
