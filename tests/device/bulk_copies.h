// Hopper's tensor memory accelerator (TMA): two-dimensional tensor maps that a kernel makes
// itself, the copies through them, and the mbarriers on which those complete.
#pragma once

#include "warp.h"

// A real one's 128 bytes are opaque, so this keeps its own fields there.
struct TensorMap {
  enum Field { kAddress, kStride, kType, kSwizzle, kColumns, kRows, kBoxColumns, kBoxRows, kCount };
  u64 fields[kCount];

  // Calls move(shared address, global address, bytes inside the tensor) for each 16 bytes of a box.
  template <class Move>
  void each_piece(u32 box, int left, int top, Move move) const {
    static const std::map<u64, int> kSizes = {{1, 2}, {2, 4}, {6, 2}, {7, 4}, {10, 2}};
    const s64 size = kSizes.at(fields[kType]), width = fields[kBoxColumns] * size;
    const u32 swizzle = (1 << fields[kSwizzle]) - 1;
    if ((fields[kAddress] | fields[kStride] | left * size) % 16 || box % 128)
      fail("misaligned: a tensor map or its box");
    for (s64 row = top; row < top + s64(fields[kBoxRows]); ++row) {
      for (s64 at = left * size; at < left * size + width; at += 16, box += 16) {
        const bool inside = row >= 0 && row < s64(fields[kRows]) && at >= 0;
        move(box ^ (box >> 7 & swizzle) << 4, fields[kAddress] + row * fields[kStride] + at,
             inside ? std::clamp<s64>(fields[kColumns] * size - at, 0, 16) : 0);
      }
    }
  }
};

inline Action tensor_map(const Statement& s) {
  const std::vector<Operand> o = s.operands;
  if (s.has("cp_fenceproxy")) {
    return [=](Warp& warp) {
      for (u32 at = 0; at < sizeof(TensorMap); at += 8) {
        const u8* field = warp.program.shared.read(warp.index, warp.address(o[1], 0) + at, 8);
        warp.program.global.write(warp.index, warp.address(o[0], 0) + at, 8, 8, field);
      }
    };
  }
  static const std::map<std::string, int> kFields = {
      {"global_address", TensorMap::kAddress}, {"global_stride", TensorMap::kStride},
      {"elemtype", TensorMap::kType},          {"swizzle_mode", TensorMap::kSwizzle},
      {"global_dim", TensorMap::kColumns},     {"box_dim", TensorMap::kBoxColumns}};
  const auto field = kFields.find(s.parts[3]);
  if (field == kFields.end()) return [](Warp&) {};
  return [o, first = field->second, wide = s.has("b64")](Warp& warp) {
    warp.each_lane([&](int l) {
      const u64 axis = o.size() > 2 ? warp[o[1]][l] : 0, given = warp[o.back()][l];
      const u64 value = wide ? given : u32(given);
      if (axis > 1) fail("unsupported: a tensor map with more than two axes");
      warp.program.shared.write(warp.index, warp.address(o[0], l) + 8 * (first + axis), 8,
                                reinterpret_cast<const u8*>(&value));
    });
  };
}

inline void advance(Transaction& transaction, s64 bytes) {
  if ((transaction.expected_bytes += bytes) || !transaction.arrived) return;
  transaction = {.phase = transaction.phase ^ 1, .coming = {}, .complete = transaction.coming};
}

inline Action mbarrier(const Statement& s) {
  const std::vector<Operand> o = s.operands;
  if (s.has("inval")) return [](Warp&) {};
  if (s.has("init")) {
    return [=](Warp& warp) {
      if (warp[o[1]][0] != 1) fail("unsupported: an mbarrier for several threads");
      warp.each_lane([&](int l) { warp.program.transactions[warp.address(o[0], l)] = {}; });
    };
  }
  if (s.has("expect_tx")) {
    return [=](Warp& warp) {
      warp.each_lane([&](int l) {
        Transaction& transaction = warp.program.transactions.at(warp.address(o[1], l));
        transaction.arrived = true;
        advance(transaction, u32(warp[o[2]][l]));
      });
    };
  }
  if (!s.has("try_wait")) return nullptr;
  return [=](Warp& warp) {
    const Transaction& transaction = warp.program.transactions.at(warp.address(o[1], 0));
    const bool complete = transaction.phase != (warp[o[2]][0] & 1);
    warp[o[0]].fill(complete);
    if (!complete) warp.state = Warp::kSpinning;
    for (size_t i = 0; complete && i < transaction.complete.size(); ++i)
      warp.program.shared.land(warp.index, transaction.complete[i].address, 16);
  };
}

inline Action tensor_copy(const Statement& s) {
  if (!s.has("2d")) return nullptr;
  const bool loads = s.has("mbarrier");
  return [loads, o = s.operands](Warp& warp) {
    auto& [shared, global, transactions] = warp.program;
    const std::vector<int>& tensor = o[loads].registers;
    warp.each_lane([&](int l) {
      const auto& map = *reinterpret_cast<const TensorMap*>(warp[tensor[0]][l]);
      const auto move = [&](u32 near, u64 far, int bytes) {
        if (loads) {
          u8 values[16] = {};
          if (bytes) std::memcpy(values, global.read(warp.index, far, bytes, 16), bytes);
          shared.send(warp.index, near, 16, values);
          Transaction& transaction = transactions.at(warp.address(o[2], l));
          transaction.coming.push_back({near, 16});
          advance(transaction, -16);
        } else {
          const u8* values = shared.lend(warp.index, near);
          if (bytes) global.write(warp.index, far, bytes, 16, values);
          warp.bulk_stores.add({near, 16});
        }
      };
      map.each_piece(warp.address(o[!loads], l), warp[tensor[1]][l], warp[tensor[2]][l], move);
    });
  };
}

inline Action bulk_copy(const Statement& s) {
  const std::vector<Operand> o = s.operands;
  if (s.is("tensormap")) return tensor_map(s);
  if (s.is("mbarrier")) return mbarrier(s);
  if (s.has("tensor")) return tensor_copy(s);
  if (s.has("commit_group")) return [](Warp& warp) { warp.bulk_stores.commit(); };
  if (s.has("wait_group")) {
    return [=](Warp& warp) {
      warp.bulk_stores.wait(warp[o[0]][0], [&](Span span) {
        warp.program.shared.give_back(warp.index, span.address);
      });
    };
  }
  if (!s.is("elect")) return nullptr;
  return [=](Warp& warp) {
    warp[o[0].registers[0]].fill(0);
    warp[o[0].registers[1]] = {1};
  };
}
