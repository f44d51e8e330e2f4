// Winograd's minimal filtering along one axis: `Outputs` results of a three-tap filter from
// Outputs + 2 products, as output(weight(g) * input(d)). Values lie `s` apart.
//
// `expand_output` and `restore_weight` are the adjoints of `output` and `weight`.
#pragma once

#include "vector.h"

namespace dk {
namespace {

template <int Outputs>
struct Filtering;

// At the points 0, 1, -1 and infinity.
template <>
struct Filtering<2> {
  static DK_INLINE void input(const Vec* d, Vec* v, int s) {
    v[0] = d[0] - d[2 * s], v[s] = d[s] + d[2 * s];
    v[2 * s] = d[2 * s] - d[s], v[3 * s] = d[3 * s] - d[s];
  }
  static DK_INLINE void weight(const Vec* g, Vec* u, int s) {
    const Vec ends = g[0] + g[2 * s];
    u[0] = g[0], u[s] = (ends + g[s]) * 0.5f, u[2 * s] = (ends - g[s]) * 0.5f, u[3 * s] = g[2 * s];
  }
  static DK_INLINE void restore_weight(const Vec* u, Vec* g, int s) {
    const Vec middle = (u[s] + u[2 * s]) * 0.5f;
    g[0] = u[0] + middle, g[s] = (u[s] - u[2 * s]) * 0.5f, g[2 * s] = middle + u[3 * s];
  }
  static DK_INLINE void output(const Vec* m, Vec* y, int s) {
    y[0] = m[0] + (m[s] + m[2 * s]), y[s] = (m[s] - m[2 * s]) + m[3 * s];
  }
  static DK_INLINE void expand_output(const Vec* y, Vec* m, int s) {
    m[0] = y[0], m[s] = y[0] + y[s], m[2 * s] = y[0] - y[s], m[3 * s] = y[s];
  }
};

// At 0, a, -a, b, -b and infinity. These round about half as much as the usual 1 and 2.
template <>
struct Filtering<4> {
  static constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
  static constexpr float at_0 = 1 / (aa * bb), at_a = 1 / (2 * aa * (aa - bb)),
                         at_b = 1 / (2 * bb * (bb - aa));

  static DK_INLINE Vec add(Vec x, float factor, Vec y) { return multiply_add(splat(factor), y, x); }

  static DK_INLINE void input(const Vec* d, Vec* v, int s) {
    const Vec even_a = add(d[4 * s], -bb, d[2 * s]), odd_a = add(d[3 * s], -bb, d[s]);
    const Vec even_b = add(d[4 * s], -aa, d[2 * s]), odd_b = add(d[3 * s], -aa, d[s]);
    v[0] = add(add(d[4 * s], -aa - bb, d[2 * s]), aa * bb, d[0]);
    v[s] = add(even_a, a, odd_a), v[2 * s] = add(even_a, -a, odd_a);
    v[3 * s] = add(even_b, b, odd_b), v[4 * s] = add(even_b, -b, odd_b);
    v[5 * s] = add(add(d[5 * s], -aa - bb, d[3 * s]), aa * bb, d[s]);
  }
  static DK_INLINE void weight(const Vec* g, Vec* u, int s) {
    const Vec ends_a = add(g[0], aa, g[2 * s]), ends_b = add(g[0], bb, g[2 * s]);
    u[0] = g[0] * at_0, u[5 * s] = g[2 * s];
    u[s] = add(ends_a, a, g[s]) * at_a, u[2 * s] = add(ends_a, -a, g[s]) * at_a;
    u[3 * s] = add(ends_b, b, g[s]) * at_b, u[4 * s] = add(ends_b, -b, g[s]) * at_b;
  }
  static DK_INLINE void restore_weight(const Vec* u, Vec* g, int s) {
    const Vec sum_a = (u[s] + u[2 * s]) * at_a, sum_b = (u[3 * s] + u[4 * s]) * at_b;
    g[0] = add(sum_a + sum_b, at_0, u[0]);
    g[s] = add((u[s] - u[2 * s]) * at_a * a, b, (u[3 * s] - u[4 * s]) * at_b);
    g[2 * s] = add(add(u[5 * s], aa, sum_a), bb, sum_b);
  }
  static DK_INLINE void output(const Vec* m, Vec* y, int s) {
    const Vec sum_a = m[s] + m[2 * s], sum_b = m[3 * s] + m[4 * s];
    const Vec gap_a = m[s] - m[2 * s], gap_b = m[3 * s] - m[4 * s];
    y[0] = (m[0] + sum_a) + sum_b;
    y[s] = add(gap_a * a, b, gap_b), y[2 * s] = add(sum_a * aa, bb, sum_b);
    y[3 * s] = add(add(m[5 * s], bb * b, gap_b), aa * a, gap_a);
  }
  static DK_INLINE void expand_output(const Vec* y, Vec* m, int s) {
    const Vec even_a = add(y[0], aa, y[2 * s]), odd_a = add(y[s], aa, y[3 * s]);
    const Vec even_b = add(y[0], bb, y[2 * s]), odd_b = add(y[s], bb, y[3 * s]);
    m[0] = y[0], m[5 * s] = y[3 * s];
    m[s] = add(even_a, a, odd_a), m[2 * s] = add(even_a, -a, odd_a);
    m[3 * s] = add(even_b, b, odd_b), m[4 * s] = add(even_b, -b, odd_b);
  }
};

}  // namespace
}  // namespace dk
