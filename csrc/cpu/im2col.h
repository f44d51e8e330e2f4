// An image as the matrix with a row for each window, so that a model's first convolution, with its
// few channels and wide, strided kernel, is a pointwise one. Rows exist only in scratch.
#pragma once

#include "tasks.h"

namespace dk {
namespace {

// One task's maker of rows, whose terms lie in the order of a channels-last weight. It keeps the
// lines that the latest windows cross, padded and channels-last, so a row is a few plain copies.
template <class Element>
class Patches {
 public:
  static constexpr Index kSpill = 64 / sizeof(Element);  // what may be overwritten after a row

  // Without an image it takes no memory, and must not be used.
  Patches(Arena& arena, const Image* image, const Grid& windows)
      : image_(image),
        windows_(windows),
        count_(image ? image->window.size[0] * image->window.size[1] : 0),
        length_(image ? (image->size[2] + 2 * image->window.padding[2]) * image->channels + kSpill
                      : 0),
        lines_(arena.take<Element>((count_ + 1) * length_)),
        held_(arena.take<Index>(count_)),
        crossed_(arena.take<const Element*>(count_)) {}

  void clear() {
    std::memset(lines_, 0, (count_ + 1) * length_ * sizeof(Element));
    for (Index slot = 0; slot < count_; ++slot) held_[slot] = -1;
  }

  // Writes a row for each of `pixels`, with zeros after it.
  void write(Range pixels, Element* out, Index stride) {
    const Index bytes = image_->window.size[2] * image_->channels * sizeof(Element);
    for (Index first = pixels.first, count; first < pixels.last; first += count) {
      const Cursor cursor(windows_.size, first);
      const Range along{cursor.at[2], lesser(cursor.at[2] + pixels.last - first, windows_.size[2])};
      Element* to = out + (first - pixels.first) * stride;
      count = along.size();
      find_lines(cursor);
      if (bytes <= 16)
        copy_runs<16, false>(along, to, stride);
      else if (bytes <= 32)
        copy_runs<32, false>(along, to, stride);
      else if (bytes <= 64)
        copy_runs<64, false>(along, to, stride);
      else
        copy_runs<32, true>(along, to, stride);
    }
  }

 private:
  // Each run is copied in pieces of `Bytes`. The next overwrites what the last piece spills.
  template <int Bytes, bool Several>
  DK_NOINLINE void copy_runs(Range along, Element* out, Index stride) const {
    const Index run = image_->window.size[2] * image_->channels, count = count_;
    const Index step = image_->window.stride[2] * image_->channels;
    const Element* const* crossed = crossed_;
    for (Index x = along.first; x < along.last; ++x, out += stride) {
      Element* to = out;
      for (Index line = 0; line < count; ++line, to += run) {
        for (Index c = 0; c < (Several ? run : 1); c += Bytes / sizeof(Element))
          std::memcpy(to + c, crossed[line] + x * step + c, Bytes);
      }
      store(to, Vec{});
    }
  }

  void find_lines(const Cursor& cursor) {
    const Window& window = image_->window;
    const Index* size = image_->size;
    const Index front = cursor.at[0] * window.stride[0] - window.padding[0];
    const Index top = cursor.at[1] * window.stride[1] - window.padding[1];
    const Element** crossed = crossed_;
    for (Index dz = 0; dz < window.size[0]; ++dz) {
      Index turn = (top + window.size[1] * window.padding[1]) % window.size[1];
      for (Index y = top, z = front + dz; y < top + window.size[1]; ++y) {
        const bool inside = z >= 0 && z < size[0] && y >= 0 && y < size[1];
        const Index slot = inside ? dz * window.size[1] + turn : count_;  // the last stays zero
        const Index line = (cursor.image * size[0] + z) * size[1] + y;
        if (inside && held_[slot] != line) fill(lines_ + slot * length_, cursor.image, z, y);
        if (inside) held_[slot] = line;
        *crossed++ = lines_ + slot * length_;
        if (++turn == window.size[1]) turn = 0;
      }
    }
  }

  void fill(Element* line, Index image, Index z, Index y) const {
    const Index channels = image_->channels, width = image_->size[2];
    const Index* stride = image_->stride;
    Element* to = line + image_->window.padding[2] * channels;
    typed(image_->data, image_->dtype, [&](auto* data) {
      const auto* from = data + image * image_->batch_stride + z * stride[0] + y * stride[1];
      if (stride[2] == channels && (channels == 1 || image_->channel_stride == 1)) {
        return for_vectors(0, width * channels,
                           [&](Index i, auto n) { store(to + i, load(from + i, n), n); });
      }
      for_vectors(0, width, [&](Index x, auto n) DK_LAMBDA {
        Vec pixels[kLanes];
        if (stride[2] == 1 && channels <= kLanes) {
          load_transposed(from + x, image_->channel_stride, int(channels), n, pixels);
          // Each store also writes zeros, over later pixels or the padding.
          for (int i = 0; i < n; ++i) store(to + (x + i) * channels, pixels[i]);
          return;
        }
        for (Index c = 0; c < channels; ++c) {
          scatter(to + x * channels + c, channels,
                  gather(from + c * image_->channel_stride + x * stride[2], stride[2], n), n);
        }
      });
    });
  }

  const Image* image_;
  Grid windows_;
  Index count_, length_;
  Element* lines_;
  Index* held_;  // which line each slot holds
  const Element** crossed_;
};

}  // namespace
}  // namespace dk
