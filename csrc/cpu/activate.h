// relu(bn(x)) and its backward pass on their own, for convolutions that a library multiplies.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "norm.h"

namespace dk {
namespace {

template <class T, class Element>
DK_NOINLINE void activate_rows(const ActivateCall call, const Activation activation, Range rows,
                               const T* x, Element* out) {
  const Index channels = call.x.columns;
  for (Index row = rows.first; row < rows.last; ++row) {
    const T* from = x + row * call.x.stride;
    Element* to = out + row * call.out.stride;
    prefetch_row(call.x, row + 8);
    if (activation.present()) {
      for_groups(0, channels, [&](auto group) DK_LAMBDA {
        group.each([&](int, Index c, auto n) DK_LAMBDA {
          store(to + c, activation.rectify(activation.at(c)(load(from + c, n))), n);
        });
      });
    } else if constexpr (std::is_same_v<T, Element>) {
      std::memcpy(to, from, channels * sizeof(T));
    } else {
      for_vectors(0, channels,
                  [&](Index c, auto n) DK_LAMBDA { store(to + c, load(from + c, n), n); });
    }
  }
}

inline Index activate(const ActivateCall& call) {
  const Split split(call.host.threads, call.rows, 1, 0, 0);
  Arena arena(call.host);
  Activation activation(arena, call.norm, call.x.columns);
  if (!arena.fits()) return arena.used();
  activation.prepare();
  parallel(split.tasks(), [&](Index task) {
    typed(call.x.data, call.x.dtype, [&](auto* x) {
      typed(call.out.data, call.out.dtype,
            [&](auto* out) { activate_rows(call, activation, split.rows_of(task), x, out); });
    });
  });
  return 0;
}

inline Index activate_backward(const ActivateBackwardCall& backward) {
  constexpr Index kRows = 16;
  const ActivateCall& call = backward.forward;
  const Range columns{0, call.x.columns};
  const Split split(call.host.threads, call.rows, 1, 0, 0);
  Arena arena(call.host);
  Activation activation(arena, call.norm, columns.last);
  NormBackward* norm_backwards = arena.take_each<NormBackward>(split.tasks(), columns.last);
  if (!arena.fits()) return arena.used();
  activation.prepare();
  parallel(split.tasks(), [&](Index task) {
    const Range rows = split.rows_of(task);
    norm_backwards[task].clear();
    for (Index first = rows.first; first < rows.last; first += kRows) {
      for (Index row = first + kRows; row < first + 2 * kRows; ++row)
        for (const Matrix& matrix : {call.x, call.out, backward.sink.partial})
          prefetch_row(matrix, row);
      typed(call.out.data, call.out.dtype, [&]<class T>(T* g) {
        const MatrixRows<T> some{g, call.out.stride, first, lesser(kRows, rows.last - first)};
        norm_backwards[task].write(some, columns, call.x, activation, backward.sink);
      });
    }
  });
  NormBackward::finish(norm_backwards, split.tasks(), columns, call.rows, activation,
                       backward.sink);
  return 0;
}

}  // namespace
}  // namespace dk
