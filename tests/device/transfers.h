// The instructions that move data: loads, stores, asynchronous copies, atomics and shuffles.
#pragma once

#include "warp.h"

inline Action load_or_store(const Statement& s) {
  const bool loads = s.parts[0] == "ld", global = s.has("global");
  if (!(global || s.has("shared")) || s.parts.back()[0] == 's') return nullptr;
  const Operand place = s.operands[loads];
  const std::vector<int> values = s.operands[!loads].registers;
  const int size = std::stoi(s.parts.back().substr(1)) / 8, bytes = size * values.size();
  return [=](Warp& warp) {
    auto& [shared, memory, _] = warp.program;
    warp.each_lane([&](int l) {
      const u64 address = warp.address(place, l);
      u8 staged[40];
      if (loads) {
        const u8* from = global ? memory.read(warp.index, address, bytes, bytes)
                                : shared.read(warp.index, address, bytes);
        for (size_t i = 0; i < values.size(); ++i)
          std::memcpy(&(warp[values[i]][l] = 0), from + i * size, size);
        return;
      }
      for (size_t i = 0; i < values.size(); ++i)
        std::memcpy(staged + i * size, &warp[values[i]][l], 8);
      if (global)
        memory.write(warp.index, address, bytes, bytes, staged);
      else
        shared.write(warp.index, address, bytes, staged);
    });
  };
}

// ldmatrix and stmatrix. Eight lanes give each 8x8 matrix's rows; a lane holds two of its values.
inline Action matrix_transfer(const Statement& s) {
  if (!s.has("m8n8")) return nullptr;
  const bool loads = s.parts[0] == "ldmatrix", transposed = s.has("trans");
  const Operand place = s.operands[loads];
  const std::vector<int> values = s.operands[!loads].registers;
  return [=](Warp& warp) {
    const Register addresses = warp[place];
    for (size_t m = 0; m < values.size(); ++m) {
      u16 rows[8][8];
      const auto address = [&](int row) { return addresses[8 * m + row] + place.offset; };
      for (int row = 0; loads && row < 8; ++row)
        std::memcpy(rows[row], warp.program.shared.read(warp.index, address(row), 16), 16);
      for (int l = 0; l < kLanes; ++l) {
        const int row = l / 4, column = l % 4 * 2;
        u16& low = transposed ? rows[column][row] : rows[row][column];
        u16& high = transposed ? rows[column + 1][row] : rows[row][column + 1];
        if (loads)
          warp[values[m]][l] = u32(high) << 16 | low;
        else
          low = warp[values[m]][l], high = warp[values[m]][l] >> 16;
      }
      for (int row = 0; !loads && row < 8; ++row)
        warp.program.shared.write(warp.index, address(row), 16, reinterpret_cast<u8*>(rows[row]));
    }
  };
}

inline Action asynchronous_copy(const Statement& s) {
  const std::vector<Operand> o = s.operands;
  if (s.has("commit_group")) return [](Warp& warp) { warp.copies.commit(); };
  if (s.has("wait_group")) {
    return [=](Warp& warp) {
      warp.copies.wait(warp[o[0]][0], [&](Span span) {
        warp.program.shared.land(warp.index, span.address, span.bytes);
      });
    };
  }
  return [=](Warp& warp) {
    warp.each_lane([&](int l) {
      const Span to{u32(warp.address(o[0], l)), int(warp[o[2]][l])};
      u8 values[16] = {};
      if (const u32 given = warp[o.back()][l]) {
        const u64 from = warp.address(o[1], l);
        std::memcpy(values, warp.program.global.read(warp.index, from, given, to.bytes), given);
      }
      warp.program.shared.send(warp.index, to.address, to.bytes, values);
      warp.copies.add(to);
    });
  };
}

inline Action atomic(const Statement& s) {
  if (!s.has("global") || !s.has("add") || !s.has("u32")) return nullptr;
  const bool both = s.has("acq_rel") && s.has("gpu");
  return [both, o = s.operands](Warp& warp) {
    warp.each_lane([&](int l) {
      u32& counter = warp.program.global.atomic(warp.address(o[1], l));
      warp[o[0]][l] = std::exchange(counter, counter + warp[o[2]][l]);
      warp.program.global.synchronise(both, both);
    });
  };
}

inline Action shuffle(const Statement& s) {
  const bool butterfly = s.has("bfly");
  if (!butterfly && !s.has("idx")) return nullptr;
  return [butterfly, o = s.operands](Warp& warp) {
    if (warp[o[3]][0] != kLanes - 1) fail("unsupported: a shuffle within part of a warp");
    const Register values = warp[o[1]];
    warp.each_lane(
        [&](int l) { warp[o[0]][l] = values[(warp[o[2]][l] ^ l * butterfly) % kLanes]; });
  };
}
