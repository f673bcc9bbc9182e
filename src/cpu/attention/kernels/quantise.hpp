// Centres, rotates and rounds tokens to bytes. Each lane holds a token, so no step works across a vector.
#pragma once

#include "cpu/attention/kernels/floats.hpp"

namespace anyattn::cpu {

/// Fixed random signs for each of a rotation's two transforms.
struct Signs {
  float of[2][kMaxByteChannels];
};

consteval Signs draw_signs() {
  Signs signs{};
  uint64_t state = 1;
  for (auto& row : signs.of) {
    for (float& sign : row) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      sign = state >> 63 != 0 ? -1 : 1;
    }
  }
  return signs;
}

/// The stages of a Hadamard transform that join Radix channels, each `distance` from the next.
template <class V, int Radix>
void butterflies(V* channels, int size, int distance) {
  for (int block = 0; block < size; block += Radix * distance) {
    for (V* first = channels + block; first < channels + block + distance; ++first) {
      V x[Radix];
      ANYATTN_UNROLL
      for (int i = 0; i < Radix; ++i) x[i] = first[i * distance];
      ANYATTN_UNROLL
      for (int half = 1; half < Radix; half *= 2) {
        ANYATTN_UNROLL
        for (int i = 0; i < Radix; ++i) {
          if ((i & half) != 0) continue;
          const V other = x[i + half];
          x[i + half] = x[i] - other;
          x[i] = x[i] + other;
        }
      }
      ANYATTN_UNROLL
      for (int i = 0; i < Radix; ++i) first[i * distance] = x[i];
    }
  }
}

/// Keeps dot products. `size` is a power of two.
template <class V>
void hadamard(V* channels, int size, const float* signs) {
  const V factor = V::all(1 / sqrtf(float(size)));
  for (int i = 0; i < size; ++i) channels[i] = channels[i] * (V::all(signs[i]) * factor);
  int distance = 1;
  for (; distance * 8 <= size; distance *= 8) butterflies<V, 8>(channels, size, distance);
  if (distance * 4 == size) butterflies<V, 4>(channels, size, distance);
  if (distance * 2 == size) butterflies<V, 2>(channels, size, distance);
}

/// Spreads each channel over at least half of the others, so that no single large one sets the scale. A count that is
/// no power of two takes two transforms, which overlap. Either way, every channel reaches the last.
template <class V>
void rotate(V* channels, int count) {
  static constexpr Signs kSigns = draw_signs();
  int size = 1;
  while (2 * size <= count) size *= 2;
  hadamard(channels, size, kSigns.of[0]);
  if (size < count) hadamard(channels + count - size, size, kSigns.of[1]);
}

template <class V>
void centre_and_rotate(V* channels, int count, const float* centre) {
  for (int i = 0; i < count; ++i) channels[i] = channels[i] - V::all(centre[i]);
  rotate(channels, count);
}

/// The sum of channels[i] * other(i), up to a whole word.
template <class V, class Other>
ANYATTN_INLINE V dot_with(const V* channels, int count, const Other& other) {
  V sums[kBytesPerWord] = {};
  for (int word = 0; word < steps(count, kBytesPerWord); ++word) {
    ANYATTN_UNROLL
    for (int i = 0; i < kBytesPerWord; ++i) {
      sums[i] = fma(channels[word * kBytesPerWord + i], other(word * kBytesPerWord + i), sums[i]);
    }
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/// Writes the words of bytes, to each of which `bias` is added, and then the scale.
template <class Bytes>
void round_to_bytes(const typename Bytes::V* channels, int count, float bias, Matrix to) {
  using V = typename Bytes::V;
  const V zero = V::all(0);
  const int words = steps(count, kBytesPerWord);
  V largest = V::all(0x1p-118F);  // keeps the scale and its inverse normal
  for (const V* x = channels; x < channels + words * kBytesPerWord; x += kBytesPerWord) {
    largest = max(largest, max(max(max(x[0], x[1]), max(x[2], x[3])),
                               max(max(zero - x[0], zero - x[1]), max(zero - x[2], zero - x[3]))));
  }
  const V inverse = V::all(127) / largest;
  const V shifter = V::all(0x1.8p23F + bias);  // adding it rounds, and leaves the integer in the lowest bits
  for (int word = 0; word < words; ++word) {
    V rounded[kBytesPerWord];
    ANYATTN_UNROLL
    for (int i = 0; i < kBytesPerWord; ++i) rounded[i] = fma(channels[word * kBytesPerWord + i], inverse, shifter);
    Bytes::join(rounded).store(at(to, word, 0));
  }
  // The scale is NaN unless the whole token is finite.
  fma(channels[count - 1], zero, largest / V::all(127)).store(at(to, words, 0));
}

/// Calls body(channels, first token) for each vector of tokens. Zeros follow the last token and the last channel.
template <class V, class Body>
ANYATTN_INLINE void for_each_vector(const Kernels& floats, const Block& from, int tokens, const Body& body) {
  V channels[kMaxByteChannels];
  for (int first = 0; first < tokens; first += V::kLanes) {
    if (first < from.rows) {
      Block part = from;
      part.data = static_cast<char*>(from.data) + first * from.row_stride * (from.dtype == DType::float32 ? 4 : 2);
      part.rows = lesser(V::kLanes, from.rows - first);
      floats.pack(part, kRightOverChannels, {reinterpret_cast<float*>(channels), V::kLanes});
    } else {
      for (V& channel : channels) channel = V::all(0);
    }
    body(channels, first);
  }
}

// The queries' bytes are raised by a bias, so a key's sums start from minus that bias times the total of its bytes.
template <class Bytes, const Kernels& FloatKernels>
void quantise_queries(const Block& from, int lanes, const float* centre, Matrix to, float* centre_dots) {
  using V = typename Bytes::V;
  for_each_vector<V>(FloatKernels, from, lanes, [&](V* channels, int first) {
    if (centre_dots != nullptr)
      dot_with(channels, from.columns, [&](int i) { return V::all(centre[i]); }).store(centre_dots + first);
    rotate(channels, from.columns);
    round_to_bytes<Bytes>(channels, from.columns, Bytes::kRightBias, {at(to, 0, first), to.stride});
  });
}

template <class Bytes, const Kernels& FloatKernels>
void quantise_keys(const Block& from, const float* centre, Matrix to) {
  using V = typename Bytes::V;
  const int count = from.columns;
  const int words = steps(count, kBytesPerWord);
  for_each_vector<V>(FloatKernels, from, from.rows, [&](V* channels, int first) {
    centre_and_rotate(channels, count, centre);
    round_to_bytes<Bytes>(channels, count, 0, {at(to, 0, first), to.stride});
    V total = Bytes::all(0);
    for (int word = 0; word < words; ++word) {
      total = Bytes::dot(V::load(at(to, word, first)), Bytes::all(int32_t(0x01010101U * Bytes::kRightBias)), total);
    }
    Bytes::negated(total).store(at(to, words + 1, first));
  });
}

template <class Bytes, const Kernels& FloatKernels>
void dots_with_queries(float* result, const Block& from, const float* centre, Matrix queries) {
  using V = typename Bytes::V;
  const int words = steps(from.columns, kBytesPerWord);
  for_each_vector<V>(FloatKernels, from, from.rows, [&](V* channels, int first) {
    centre_and_rotate(channels, from.columns, centre);
    const V scale = V::load(at(queries, words, first));
    const auto query = [&](int i) {
      const V word = V::load(at(queries, i / kBytesPerWord, first));
      return Bytes::right_byte(word, i % kBytesPerWord) * scale;
    };
    dot_with(channels, from.columns, query).store(result + first);
  });
}

}  // namespace anyattn::cpu
