// The calls of a plan, which Python hands over in one go.
#pragma once

#include <algorithm>
#include <cstring>

#include "../interface.h"

namespace dk {
namespace {

// One call of a program. In the program's words, its level, operation, length and number of
// addresses come first; then its struct; and then for each address, which word of the struct holds
// its offset and which of `starts` that is from.
struct Call {
  Index level;
  Operation operation;
  union {
    Index words[sizeof(EnterBackwardCall) / sizeof(Index)];  // the longest
    ConvCall conv;
  };

  const Index* read(const Index* from, const Index* starts) {
    level = from[0], operation = Operation(from[1]);
    const Index length = from[2], addresses = from[3];
    std::memcpy(words, from + 4, length * sizeof *words);
    from += 4 + length;
    for (Index i = 0; i < addresses; ++i, from += 2) words[from[0]] += starts[from[1]];
    return from;
  }
};

// At batch 1 a convolution is so short that its first reads from memory would show.
inline void announce(const ConvCall& next, Host& host) {
  constexpr Index kFirstInputs = 128, kFirstOutputs = 128, kMostWeights = 1 << 16;
  if (next.packed.data) {
    constexpr Index kRow = 1024;
    host.upcoming = {next.packed.data, kRow, kRow, kFloat32};
    host.upcoming_rows = std::min(next.packed.bytes / Index(sizeof(float)), kMostWeights) / kRow;
    return;
  }
  const Index *side = next.weight.side, taps = side[0] * side[1] * side[2];
  const Index row = next.x.columns * taps, columns = taps > 1 ? row : std::min(row, kFirstInputs);
  host.upcoming = {next.weight.data, row, columns, next.weight.dtype};
  host.upcoming_rows = std::min({next.out.columns, kFirstOutputs, kMostWeights / columns});
}

}  // namespace
}  // namespace dk
