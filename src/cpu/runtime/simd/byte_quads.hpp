// Operands of four bytes a word. The vector's lanes hold the integers' bits.
#pragma once

#include "cpu/runtime/simd/common.hpp"

namespace anyattn::cpu {

/// `Integers` is the compiler's vector of int32_t that is as wide as `Vector`. An instruction set derives from this,
/// and adds dot(left, right, sum): the sum plus the products of each lane's bytes.
template <class Vector, class Integers, int RightBias>
struct ByteQuads {
  using V = Vector;
  /// What the right operand's bytes are raised by: 128 if `dot` takes them as unsigned, else 0.
  static constexpr int kRightBias = RightBias;

  /// Words from the lowest bytes of four vectors.
  static ANYATTN_INLINE V join(const V (&values)[4]) {
    const auto byte = [&](int i) { return (Integers(values[i].raw) & 0xff) << 8 * i; };
    return from_bits(byte(0) | byte(1) | byte(2) | byte(3));
  }

  /// The value of each lane's byte `i`, as a float and without the bias.
  static ANYATTN_INLINE V right_byte(V words, int i) {
    const Integers raised = (Integers(words.raw) >> 8 * i & 0xff) ^ (128 - RightBias);
    return to_floats(from_bits(raised - 128));
  }

  static ANYATTN_INLINE V all(int32_t word) { return from_bits(Integers{} + word); }
  static ANYATTN_INLINE V negated(V integers) { return from_bits(-Integers(integers.raw)); }
  static ANYATTN_INLINE V to_floats(V integers) {
    return {__builtin_convertvector(Integers(integers.raw), decltype(V::raw))};
  }

 private:
  static ANYATTN_INLINE V from_bits(Integers bits) { return {decltype(V::raw)(bits)}; }
};

}  // namespace anyattn::cpu
