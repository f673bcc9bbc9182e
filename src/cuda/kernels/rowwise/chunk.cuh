// Reads and writes a thread's eight channels of a row.
#pragma once

#include "common/view.cuh"
#include "rowwise/params.hpp"

// NOLINTNEXTLINE(bugprone-macro-parentheses): the first argument is a name
#define ANYATTN_EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

namespace anyattn::kernels {

/// Arithmetic on it is elementwise.
struct Floats {
  float x[kChunk];

  template <class Function>
  static DEVICE Floats of(const Function& element) {
    Floats result;
    ANYATTN_EACH(i, kChunk) result.x[i] = element(i);
    return result;
  }
  DEVICE float operator[](int i) const { return x[i]; }
  DEVICE Floats operator+(const Floats& other) const {
    return of([&](int i) { return x[i] + other[i]; });
  }
  DEVICE Floats operator*(const Floats& other) const {
    return of([&](int i) { return x[i] * other[i]; });
  }
  DEVICE Floats operator+(float term) const {
    return of([&](int i) { return x[i] + term; });
  }
  DEVICE Floats operator*(float factor) const {
    return of([&](int i) { return x[i] * factor; });
  }
  DEVICE float sum() const { return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])); }
  DEVICE float dot(const Floats& other) const {
    float total = x[0] * other[0];
    ANYATTN_EACH(i, kChunk - 1) total = fmaf(x[i + 1], other[i + 1], total);
    return total;
  }
};

/// As it lies in memory, which takes half the registers. Channels that do not exist are zero.
template <DType Element>
struct Chunk {
  static constexpr bool kWide = Element == DType::float32;
  using Run = Either<kWide, uint4, uint2>;  // of four channels
  static constexpr int kWords = kWide ? 8 : 4;
  alignas(16) u32 words[kWords];

  static DEVICE Chunk rounded(const Floats& x) {
    Chunk chunk;
    ANYATTN_EACH(i, kWords) {
      if constexpr (kWide) {
        chunk.words[i] = __float_as_uint(x[i]);
      } else {
        chunk.words[i] = ptx::pack<Element>(x[2 * i], x[2 * i + 1]);
      }
    }
    return chunk;
  }

  DEVICE Floats widened() const {
    return Floats::of([&](int i) {
      if constexpr (kWide) {
        return __uint_as_float(words[i]);
      } else {
        return ptx::widen<Element>(words[i / 2], i % 2);
      }
    });
  }

  template <class Channels>
  static DEVICE Chunk load(const View& view, int batch, int head, int token, const Channels& channels) {
    const auto* row = row_of<const Either<kWide, u32, u16>>(view, batch, head, token);
    Chunk chunk{};
    if constexpr (!Config::aligned) {
      ANYATTN_EACH(i, kChunk) {
        const u32 bits = channels.has(i) ? __ldg(row + channels[i] * view.channel_stride) : 0;
        chunk.words[kWide ? i : i / 2] |= bits << (kWide ? 0 : i % 2 * 16);
      }
    } else if (channels.exists) {
      using Piece = Either<Channels::kContiguous, uint4, Run>;
      constexpr int kPieces = sizeof(Chunk) / sizeof(Piece);
      ANYATTN_EACH(i, kPieces)
      reinterpret_cast<Piece*>(chunk.words)[i] = __ldg(reinterpret_cast<const Piece*>(row + channels[4 * i]));
    }
    return chunk;
  }

  template <class Channels>
  DEVICE void store(const View& view, int batch, int head, int token, const Channels& channels) const {
    using Stored = Either<kWide, u32, u16>;
    auto* row = row_of<Stored>(view, batch, head, token);
    if constexpr (!Config::aligned) {
      ANYATTN_EACH(i, kChunk) {
        if (channels.has(i))
          row[channels[i] * view.channel_stride] = Stored(kWide ? words[i % kWords] : words[i / 2] >> i % 2 * 16);
      }
    } else if (channels.exists) {
      using Piece = Either<Channels::kContiguous, uint4, Run>;
      constexpr int kPieces = sizeof(Chunk) / sizeof(Piece);
      ANYATTN_EACH(i, kPieces) * reinterpret_cast<Piece*>(row + channels[4 * i]) =
          reinterpret_cast<const Piece*>(words)[i];
    }
  }
};

}  // namespace anyattn::kernels
