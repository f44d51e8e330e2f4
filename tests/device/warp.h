// A warp's state, and the number formats that its registers hold.
#pragma once

#include <bit>
#include <deque>
#include <functional>
#include <utility>

#include "memory.h"

constexpr int kLanes = 32;
using Register = std::array<u64, kLanes>;

struct Span {
  u32 address;
  int bytes;
};

// Asynchronous accesses of shared memory, in the groups that a kernel commits and waits for.
class InFlight {
 public:
  void add(Span span) { open_.push_back(span); }
  void commit() { groups_.push_back(std::exchange(open_, {})); }

  template <class Finish>
  void wait(size_t most_left, Finish finish) {
    for (; groups_.size() > most_left; groups_.pop_front())
      for (const Span& span : groups_.front()) finish(span);
  }

 private:
  std::vector<Span> open_;
  std::deque<std::vector<Span>> groups_;
};

// An mbarrier that one thread arrives on, and that bulk copies complete.
struct Transaction {
  s64 expected_bytes = 0;
  bool arrived = false;
  u32 phase = 0;
  std::vector<Span> coming, complete;
};

struct Program {
  SharedMemory shared;
  GlobalMemory global;
  std::map<u32, Transaction> transactions = {};
};

struct Warp {
  enum State { kRunning, kSpinning, kAtBarrier, kDone };

  Program& program;
  int index;
  Register* registers;
  int next = 0;
  u32 active = ~0u;  // the lanes whose guard holds
  State state = kRunning;
  InFlight copies = {}, products = {}, bulk_stores = {};

  Register& operator[](int slot) { return registers[slot]; }
  u64 address(const Operand& operand, int lane) { return (*this)[operand][lane] + operand.offset; }

  template <class Body>
  void each_lane(Body body) {
    for (u32 left = active; left; left &= left - 1) body(std::countr_zero(left));
  }
};

using Action = std::function<void(Warp&)>;

enum class Format { kFloat32, kTf32, kBfloat16, kFloat16 };

inline Format format_of(const std::string& type) {
  if (type.starts_with("f32")) return Format::kFloat32;
  if (type.starts_with("tf32")) return Format::kTf32;
  if (type.starts_with("bf16")) return Format::kBfloat16;
  if (type.starts_with("f16")) return Format::kFloat16;
  fail("unsupported: the type ", type);
}

inline float decode(Format format, u32 bits) {
  if (format == Format::kFloat16) return std::bit_cast<_Float16>(u16(bits));
  if (format == Format::kTf32) bits &= ~0x1fffu;  // tensor cores truncate
  return std::bit_cast<float>(format == Format::kBfloat16 ? bits << 16 : bits);
}

inline u32 encode(Format format, float value) {
  const u32 bits = std::bit_cast<u32>(value);
  if (format == Format::kFloat32) return value != value ? 0x7fffffff : bits;
  if (format == Format::kFloat16) return std::bit_cast<u16>(_Float16(value));
  if (format == Format::kTf32) return value != value ? 0x7fffe000 : (bits + 0x1000) & ~0x1fffu;
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
