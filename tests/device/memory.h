// Shared and global memory that check each access: its alignment, its bounds, and races.
//
// Time is counted in epochs, each of which a barrier ends. Two warps race if one writes a byte
// that the other touches in the same epoch. That does not depend on the order in which they run.
#pragma once

#include <array>
#include <cstring>
#include <unordered_map>

#include "ptx.h"

class SharedMemory {
 public:
  explicit SharedMemory(u32 bytes)
      : data_(bytes), written_(bytes), read_(bytes), lent_(bytes / 16 + 1) {}

  // For a new program. What it has not written is NaN.
  void reset() {
    std::ranges::fill(data_, 0xff);
    std::ranges::fill(written_, 0);
    std::ranges::fill(read_, 0);
    std::ranges::fill(lent_, 0);
    epoch_ = kEpoch;
  }

  void barrier() { epoch_ += kEpoch; }

  const u8* read(int warp, u32 address, int bytes) {
    const u32 at = offset(address, bytes);
    const u64 own = 1ull << warp;
    bool pending = false, race = false;
    for (u32 i = at; i < at + bytes; ++i) {
      pending |= written_[i] == kPending;
      race |= (written_[i] >= epoch_) & !(written_[i] & own);
      read_[i] = std::max(read_[i], epoch_) | own;
    }
    if (pending) fail("race: shared byte ", at, " is read before its copy was waited for");
    if (race) fail("race: shared byte ", at, " is read with no barrier since another warp's write");
    return &data_[at];
  }

  // Warps that hold the same value may all write it.
  void write(int warp, u32 address, int bytes, const u8* values) {
    const u32 at = offset(address, bytes);
    const u64 own = 1ull << warp;
    bool race = false;
    for (u32 i = at; i < at + bytes; ++i) {
      const bool changes = data_[i] != values[i - at];
      const u64 others = (written_[i] >= epoch_ ? written_[i] : 0) |  //
                         (read_[i] >= epoch_ ? read_[i] : 0);
      race |= changes & (u32(others & ~own) != 0);
      written_[i] = (changes ? epoch_ : std::max(written_[i], epoch_)) | own;
    }
    if (race)
      fail("race: shared byte ", at, " is written with no barrier since another warp's use");
    if (lent_[at / 16])
      fail("race: shared byte ", at, " is written before its reader was waited for");
    std::memcpy(&data_[at], values, bytes);
  }

  // An asynchronous write, which nobody may touch until it has landed.
  void send(int warp, u32 address, int bytes, const u8* values) {
    write(warp, address, bytes, values);
    std::fill_n(&written_[address - kSharedBase], bytes, kPending);
  }

  void land(int warp, u32 address, int bytes) {
    for (u32 i = address - kSharedBase; bytes--; ++i) {
      if (written_[i] == kPending) written_[i] = epoch_;
      if (written_[i] >= epoch_) written_[i] |= 1ull << warp;
    }
  }

  // An asynchronous read of 16 bytes, which nobody may write until they are given back.
  const u8* lend(int warp, u32 address) {
    const u8* values = read(warp, address, 16);
    ++lent_[(address - kSharedBase) / 16];
    return values;
  }

  void give_back(int warp, u32 address) {
    read(warp, address, 16);
    --lent_[(address - kSharedBase) / 16];
  }

 private:
  // A byte's record is the epoch of its last use, above a bit for each warp that used it then.
  static constexpr u64 kEpoch = 1ull << 32, kPending = ~0ull;

  u32 offset(u32 address, int bytes) const {
    if (address % bytes) fail("misaligned: ", bytes, " bytes of shared memory at ", address);
    if (address < kSharedBase || address - kSharedBase + bytes > data_.size())
      fail("out of bounds: ", bytes, " bytes of shared memory at ", address);
    return address - kSharedBase;
  }

  std::vector<u8> data_;
  std::vector<u64> written_, read_;
  std::vector<u16> lent_;
  u64 epoch_ = kEpoch;
};

struct Extent {
  u64 first, last;
};

// The host's memory. Programs may share a byte that one of them writes only through an atomic:
// the first passes a barrier and releases, and the second acquires.
class GlobalMemory {
 public:
  explicit GlobalMemory(std::vector<Extent> extents) : extents_(std::move(extents)) {}

  void start_program() {
    released_.push_back(0);
    epoch_ = 1, acquired_ = false;
  }

  void barrier() { ++epoch_; }

  void synchronise(bool acquires, bool releases) {
    if (releases) released_.back() = epoch_;
    acquired_ |= acquires;
  }

  const u8* read(int warp, u64 address, int bytes, int alignment) {
    const Use now = use(warp);
    for (Record* record = records(address, bytes, alignment); bytes--; ++record) {
      if (!precedes(record->write, now))
        fail("race: a read of what another warp or program writes");
      if (precedes(record->read, now) || record->read.program == now.program) record->read = now;
    }
    return reinterpret_cast<const u8*>(address);
  }

  void write(int warp, u64 address, int bytes, int alignment, const u8* values) {
    const Use now = use(warp);
    Record* record = records(address, bytes, alignment);
    u8* to = reinterpret_cast<u8*>(address);
    for (int i = 0; i < bytes; ++i, ++record) {
      if (to[i] != values[i] && !(precedes(record->write, now) && precedes(record->read, now)))
        fail("race: a write to what another warp or program uses");
      record->write = now, to[i] = values[i];
    }
  }

  u32& atomic(u64 address) {
    records(address, 4, 4);
    return *reinterpret_cast<u32*>(address);
  }

 private:
  struct Use {
    u32 program, epoch : 27, warp : 5;  // programs count from 1
  };
  struct Record {
    Use write, read;
  };
  static constexpr u64 kPage = 512;

  Use use(int warp) const { return {u32(released_.size()), epoch_, u32(warp)}; }

  bool precedes(Use earlier, Use now) const {
    if (earlier.program == now.program)
      return earlier.epoch < now.epoch || earlier.warp == now.warp;
    return !earlier.program || (acquired_ && earlier.epoch < released_[earlier.program - 1]);
  }

  Record* records(u64 address, int bytes, int alignment) {
    if (address % alignment)
      fail("misaligned: ", alignment, " bytes of global memory at ", address);
    const auto holds = [=](Extent e) { return e.first <= address && address + bytes <= e.last; };
    if (std::ranges::none_of(extents_, holds))
      fail("out of bounds: ", bytes, " bytes of global memory at ", address);
    return &pages_[address / kPage][address % kPage];
  }

  std::vector<Extent> extents_;
  std::unordered_map<u64, std::array<Record, kPage>> pages_;
  std::vector<u32> released_;  // for each program, the epoch in which it last did so
  u32 epoch_ = 1;
  bool acquired_ = false;
};
