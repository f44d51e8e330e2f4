// The tensor cores' instructions: mma, and a warp's share of a wgmma.
#pragma once

#include "warp.h"

// 16 rows by `columns`, over 32 bytes of terms.
struct Product {
  Format format;
  int columns, per_word = format == Format::kTf32 ? 1 : 2, terms = 8 * per_word;
  float a[16][16], b[16][256];

  Product(Format format, int columns) : format(format), columns(columns) {}

  // Calls take(row, term, value) for a register that holds 8 rows of 16 bytes.
  template <class Take>
  void unpack(const Register& fragment, Take take) const {
    for (int l = 0; l < kLanes; ++l)
      for (int i = 0; i < per_word; ++i)
        take(l / 4, l % 4 * per_word + i, decode(format, fragment[l] >> 16 * i));
  }

  void read_a(Warp& warp, const std::vector<int>& from) {
    for (int j = 0; j < 4; ++j) {
      unpack(warp[from[j]], [&](int row, int term, float value) {
        a[j % 2 * 8 + row][j / 2 * terms / 2 + term] = value;
      });
    }
  }

  void read_b(Warp& warp, const std::vector<int>& from) {
    for (int j = 0; j < 2; ++j) {
      unpack(warp[from[j]],
             [&](int column, int term, float value) { b[j * terms / 2 + term][column] = value; });
    }
  }

  // Calls take(row - first, term, value) for `count` rows of the matrix that a descriptor gives.
  template <class Take>
  void read_shared(Warp& warp, u64 descriptor, bool transposed, int first, int count, Take take) {
    const auto field = [=](int bit) { return u32(descriptor >> bit & 0x3fff) << 4; };
    const u32 start = field(0), leading = field(16), stride = field(32), mode = descriptor >> 62;
    if (!mode) fail("unsupported: a wgmma operand that is not swizzled");
    const int width = 256 >> mode, size = 4 / per_word, run = 16 / size;
    for (int row = first; row < first + count; row += transposed ? run : 1) {
      for (int term = 0; term < terms; term += transposed ? 1 : run) {
        u32 address = start + (transposed ? row * size % width + row * size / width * leading +
                                                term % 8 * width + term / 8 * stride
                                          : row % 8 * width + row / 8 * stride + term * size);
        address ^= (address >> 7 & (width / 16 - 1)) << 4;
        u32 words[4];
        std::memcpy(words, warp.program.shared.lend(warp.index, address), 16);
        warp.products.add({address, 16});
        for (int i = 0; i < run; ++i) {
          const float value = decode(format, words[i / per_word] >> 16 * (i % per_word));
          take(row - first + i * transposed, term + i * !transposed, value);
        }
      }
    }
  }

  void multiply(Warp& warp, const std::vector<int>& to, const std::vector<int>* addend) const {
    float sums[16][256];
    for (int row = 0; row < 16; ++row) {
      std::fill_n(sums[row], columns, 0.f);
      for (int term = 0; term < terms; ++term)
        for (int c = 0; c < columns; ++c) sums[row][c] += a[row][term] * b[term][c];
    }
    for (size_t i = 0; i < to.size(); ++i) {
      for (int l = 0; l < kLanes; ++l) {
        const float sum = sums[i / 2 % 2 * 8 + l / 4][i / 4 * 8 + l % 4 * 2 + i % 2];
        const float before = addend ? decode(Format::kFloat32, warp[(*addend)[i]][l]) : 0;
        warp[to[i]][l] = encode(Format::kFloat32, before + sum);
      }
    }
  }
};

inline Action mma(const Statement& s) {
  if (s.operands[1].registers.size() != 4 || s.parts.back() != "f32") return nullptr;
  return [format = format_of(s.parts[s.parts.size() - 2]), o = s.operands](Warp& warp) {
    Product product(format, 8);
    product.read_a(warp, o[1].registers);
    product.read_b(warp, o[2].registers);
    product.multiply(warp, o[0].registers, &o[3].registers);
  };
}

inline Action wgmma(const Statement& s) {
  const std::vector<Operand> o = s.operands;
  if (s.has("fence")) return [](Warp&) {};
  if (s.has("commit_group")) return [](Warp& warp) { warp.products.commit(); };
  if (s.has("wait_group")) {
    return [=](Warp& warp) {
      warp.products.wait(warp[o[0]][0], [&](Span span) {
        warp.program.shared.give_back(warp.index, span.address);
      });
    };
  }
  // The operands: d, a, b, whether to add d, a's and b's signs, and which of them are transposed.
  return [o, format = format_of(s.parts.back())](Warp& warp) {
    if (warp[o[4]][0] != 1 || warp[o[5]][0] != 1) fail("unsupported: a negated wgmma operand");
    Product product(format, 2 * o[0].registers.size());
    if (o[1].registers.size() > 1) {
      product.read_a(warp, o[1].registers);
    } else {
      product.read_shared(warp, warp[o[1]][0], o.size() > 6 && warp[o[6]][0], warp.index % 4 * 16,
                          16, [&](int row, int term, float v) { product.a[row][term] = v; });
    }
    product.read_shared(warp, warp[o[2]][0], o.size() > 6 && warp[o.back()][0], 0, product.columns,
                        [&](int column, int term, float v) { product.b[term][column] = v; });
    product.multiply(warp, o[0].registers, warp[o[3]][0] & 1 ? &o[0].registers : nullptr);
  };
}
