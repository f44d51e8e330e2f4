// The instructions that compute within a thread.
#pragma once

#include <cmath>

#include "warp.h"

// `result = function(a, b, c, d)` in each active lane. Operands that are absent repeat the last.
template <class Function>
Action lanewise(int result, std::vector<int> from, Function function) {
  from.resize(4, from.back());
  return [=, a = from[0], b = from[1], c = from[2], d = from[3]](Warp& warp) {
    Register values;
    for (int l = 0; l < kLanes; ++l)
      values[l] = function(warp[a][l], warp[b][l], warp[c][l], warp[d][l]);
    if (warp.active == ~0u)
      warp[result] = values;
    else
      warp.each_lane([&](int l) { warp[result][l] = values[l]; });
  };
}

template <class Function>
Action lanewise(const Statement& s, Function function) {
  return lanewise(s.operands[0], {s.operands.begin() + 1, s.operands.end()}, function);
}

#define LANEWISE(...) lanewise(s, [=](u64 a, u64 b, u64 c, u64 d) -> u64 { return __VA_ARGS__; })

inline bool is_float(const std::string& type) { return type.find('f') != type.npos; }

// Registers keep whatever lies above a value's bits, so each reader extends it.
struct Integer {
  int bits;
  bool is_signed;

  explicit Integer(const std::string& type)
      : bits(type == "pred" ? 1 : std::stoi(type.substr(1))), is_signed(type[0] == 's') {}

  s64 operator()(u64 value) const {
    value <<= 64 - bits;
    return is_signed ? s64(value) >> (64 - bits) : value >> (64 - bits);
  }

  bool less(u64 a, u64 b) const {
    return is_signed ? (*this)(a) < (*this)(b) : u64((*this)(a)) < u64((*this)(b));
  }

  u64 quotient(u64 a, u64 b) const {
    const s64 n = (*this)(a), by = (*this)(b);
    return !by ? -1 : is_signed ? (by == -1 ? -u64(n) : n / by) : u64(n) / u64(by);
  }
};

inline u64 permuted_bytes(u32 low, u32 high, u32 selectors) {
  u64 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const u8 byte = (u64(high) << 32 | low) >> 8 * (selectors & 7);
    result |= u64(selectors & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * i;
  }
  return result;
}

inline Action integer_arithmetic(const Statement& s) {
  const std::string& name = s.parts[0];
  const Integer n(s.parts.back());
  if (name == "add") return LANEWISE(a + b);
  if (name == "sub") return LANEWISE(a - b);
  if (name == "neg") return LANEWISE(-a);
  if (name == "abs") return LANEWISE(n(a) < 0 ? -a : a);
  if (name == "not") return LANEWISE(~a);
  if (name == "and") return LANEWISE(a & b);
  if (name == "or") return LANEWISE(a | b);
  if (name == "xor") return LANEWISE(a ^ b);
  if (name == "min") return LANEWISE(n.less(a, b) ? a : b);
  if (name == "max") return LANEWISE(n.less(a, b) ? b : a);
  if (name == "div") return LANEWISE(n.quotient(a, b));
  if (name == "rem") return LANEWISE(a - n.quotient(a, b) * b);
  if (name == "shl") return LANEWISE(u32(b) < 64 ? a << u32(b) : 0);
  if (name == "shr" && n.is_signed) return LANEWISE(n(a) >> std::min(u32(b), 63u));
  if (name == "shr") return LANEWISE(u32(b) < 64 ? u64(n(a)) >> u32(b) : 0);
  if (name == "prmt" && s.parts.size() == 2) return LANEWISE(permuted_bytes(a, b, c));
  if (s.is("shf.l.wrap")) return LANEWISE((b << 32 | u32(a)) << (c & 31) >> 32);
  if (s.is("shf.r.wrap")) return LANEWISE((b << 32 | u32(a)) >> (c & 31));
  if (name == "bfe" && n.is_signed) return LANEWISE(s64(a << (64 - u8(b) - u8(c))) >> (64 - u8(c)));
  if (name == "bfe") return LANEWISE(u64(n(a)) >> u8(b) & ((1ull << u8(c)) - 1));
  if (name == "bfi") return LANEWISE(b ^ ((b ^ a << u8(c)) & ((1ull << u8(d)) - 1) << u8(c)));
  const u64 adds = name == "mad";
  if ((adds || name == "mul") && !s.has("hi")) return LANEWISE(u64(n(a)) * n(b) + adds * c);
  if ((adds || name == "mul") && n.bits < 64)
    return LANEWISE((u64(n(a)) * n(b) >> n.bits) + adds * c);
  return nullptr;
}

// `function` of floats, which may be narrow or come in pairs. A last type that differs from the
// result's is that of the first operand, and of a product's second.
template <class Function>
Action float_lanewise(const Statement& s, Function function) {
  const std::string &last = s.parts.back(), &before = s.parts[s.parts.size() - 2];
  constexpr Format f32 = Format::kFloat32;
  if (last == "f32")
    return LANEWISE(encode(f32, function(decode(f32, a), decode(f32, b), decode(f32, c))));
  const Format first = format_of(last), own = before == "f32" ? f32 : first;
  const Format second = s.parts[0] == "fma" ? first : own;
  const auto one = [=](u64 a, u64 b, u64 c) -> u64 {
    return encode(own, function(decode(first, a), decode(second, b), decode(own, c)));
  };
  const int half = !last.ends_with("x2") ? 0 : own == f32 ? 32 : 16;
  return LANEWISE(one(a, b, c) | (half ? one(a >> half, b >> half, c >> half) << half : 0));
}

#define FLOATWISE(...) \
  float_lanewise(s, [=](float a, float b, float c) -> float { return __VA_ARGS__; })

inline Action float_arithmetic(const Statement& s) {
  const std::string& name = s.parts[0];
  const bool keeps_nan = s.has("NaN");
  if (name == "add") return FLOATWISE(a + b);
  if (name == "sub") return FLOATWISE(a - b);
  if (name == "mul") return FLOATWISE(a * b);
  if (name == "div") return FLOATWISE(a / b);
  if (name == "fma") return FLOATWISE(std::fma(a, b, c));
  if (name == "neg") return FLOATWISE(-a);
  if (name == "abs") return FLOATWISE(std::fabs(a));
  if (name == "rcp") return FLOATWISE(1 / a);
  if (name == "rsqrt") return FLOATWISE(1 / std::sqrt(double(a)));
  if (name == "max") return FLOATWISE(keeps_nan && std::isunordered(a, b) ? NAN : std::fmax(a, b));
  if (name == "min") return FLOATWISE(keeps_nan && std::isunordered(a, b) ? NAN : std::fmin(a, b));
  return nullptr;
}

inline Action comparison(const Statement& s) {
  // A bit for each outcome that makes it true: less, equal, greater, unordered.
  static const std::map<std::string, int> kOutcomes = {
      {"lt", 1},  {"eq", 2},  {"le", 3},   {"gt", 4},   {"ne", 5},   {"ge", 6},   {"num", 7},
      {"nan", 8}, {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
  if (s.parts.size() != 3 || !kOutcomes.contains(s.parts[1])) return nullptr;
  const int outcomes = kOutcomes.at(s.parts[1]);
  if (!is_float(s.parts[2])) {
    const Integer n(s.parts[2]);
    return LANEWISE(outcomes >> (n.less(a, b) ? 0 : n.less(b, a) ? 2 : 1) & 1);
  }
  const Format format = format_of(s.parts[2]);
  return lanewise(s, [=](u64 a, u64 b, u64, u64) -> u64 {
    const float x = decode(format, a), y = decode(format, b);
    return outcomes >> (x < y ? 0 : x == y ? 1 : x > y ? 2 : 3) & 1;
  });
}

inline Action conversion(const Statement& s) {
  const std::string &from = s.parts.back(), &to = s.parts[s.parts.size() - 2];
  if (s.has("rz") || s.has("sat") || s.has("satfinite")) return nullptr;
  if (!is_float(from)) {
    const Integer n(from);
    if (!is_float(to)) return LANEWISE(n(a));
    const Format format = format_of(to);
    return LANEWISE(encode(format, n(a)));
  }
  const Format source = format_of(from), target = format_of(to);
  const bool relu = s.has("relu");
  const auto one = [=](u64 bits) -> u64 {
    const float value = decode(source, bits);
    return encode(target, relu && value <= 0 ? 0 : value);
  };
  return to.ends_with("x2") ? LANEWISE(one(a) << 16 | one(b)) : LANEWISE(one(a));
}

// Also joins values into a wider one, or takes one apart.
inline Action move(const Statement& s) {
  const std::vector<int> to = s.operands[0].registers, from = s.operands[1].registers;
  if (to.size() == from.size()) return LANEWISE(a);
  const int width = Integer(s.parts.back()).bits / std::max(to.size(), from.size());
  return [=](Warp& warp) {
    warp.each_lane([&](int l) {
      u64 whole = from.size() == 1 ? warp[from[0]][l] : 0;
      for (size_t i = 0; to.size() == 1 && i < from.size(); ++i)
        whole |= (warp[from[i]][l] & ((1ull << width) - 1)) << i * width;
      for (size_t i = 0; i < to.size(); ++i) warp[to[i]][l] = whole >> i * width;
    });
  };
}

inline Action arithmetic(const Statement& s) {
  const std::string& name = s.parts[0];
  if (name == "mov") return move(s);
  if (name == "cvta" || s.is("ld.param")) return s.operands[1].offset ? nullptr : LANEWISE(a);
  if (name == "selp") return LANEWISE(c & 1 ? a : b);
  if (name == "setp") return comparison(s);
  if (name == "cvt") return conversion(s);
  return is_float(s.parts.back()) ? float_arithmetic(s) : integer_arithmetic(s);
}
