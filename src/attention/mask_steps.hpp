// What the steps of a mask program compute. NVRTC reads it too, so it includes nothing.
#pragma once

namespace anyattn::program {

// clang-format off
/// As anyattn_mask_operation.
enum class Operation {
  sample, head, query, key, constant,
  index, load, convert, floor, sqrt, exp, log2,
  add, subtract, multiply, divide, minimum, maximum, less, less_equal, equal,
  floor_divide, bit_and, bit_or, bit_xor, shift_left, shift_right,
  select
};
// clang-format on

/// As anyattn_mask_type.
enum class Type { boolean, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64 };

/// Which of a score's two positions a step depends on.
constexpr int kByQuery = 1, kByKey = 2, kByScore = kByQuery | kByKey;

/// A step without its number or address.
struct Step {
  Operation operation;
  Type type;
  int a, b, c;  // missing operands repeat the others
  int varies;
  bool is_shared;  // whether it varies by query alone, and each score needs it

  constexpr Type result() const {
    return operation >= Operation::less && operation <= Operation::equal ? Type::boolean : type;
  }
};

template <int Place, class First, class... Rest>
struct Nth : Nth<Place - 1, Rest...> {};
template <class First, class... Rest>
struct Nth<0, First, Rest...> {
  using Result = First;
};
template <Type Kind>
using Number = typename Nth<int(Kind), bool, unsigned char, signed char, short, int, long long, float, float, float,
                            double>::Result;

template <class T>
constexpr bool kIsReal = double(T(0.5)) == 0.5;

/// Floats reach the narrow integers through 64 bits, and so wrap around.
template <class To, class From>
To converted(From value) {
  if constexpr (kIsReal<From> && !kIsReal<To> && int(To(2)) == 2) {
    return To(static_cast<long long>(value));
  } else {
    return To(value);
  }
}

inline long long clamped_index(long long position, long long size) {
  const long long from_start = position < 0 ? position + size : position;
  return from_start < 0 ? 0 : from_start < size ? from_start : size - 1;
}

template <Operation Which, class T>
T of_integers(T a, T b) {
  using enum Operation;
  using Wide = long long;
  using Bits = unsigned long long;
  if constexpr (Which == add) return T(Bits(a) + Bits(b));
  if constexpr (Which == subtract) return T(Bits(a) - Bits(b));
  if constexpr (Which == multiply) return T(Bits(a) * Bits(b));
  if constexpr (Which == bit_and) return T(a & b);
  if constexpr (Which == bit_or) return T(a | b);
  if constexpr (Which == bit_xor) return T(a ^ b);
  if constexpr (Which == shift_left) return Bits(b) < 8 * sizeof(T) ? T(Bits(a) << Bits(b)) : T(0);
  if constexpr (Which == shift_right) return T(Wide(a) >> (Bits(b) < 63 ? Bits(b) : 63));
  if (b == 0 || Wide(b) == -1) return T(Bits(a) * Bits(b));  // a processor may trap on these
  const Wide quotient = Wide(a) / Wide(b);
  return T(quotient - Wide(Which == floor_divide && (Wide(a) ^ Wide(b)) < 0 && quotient * b != a));
}

/// The operations with two operands.
template <Operation Which, class T>
T combined(T a, T b) {
  using enum Operation;
  [[maybe_unused]] const bool is_nan = a != a;  // NOLINT(misc-redundant-expression)
  if constexpr (Which == minimum) return a < b || is_nan ? a : b;
  if constexpr (Which == maximum) return a > b || is_nan ? a : b;
  if constexpr (Which == less) return a < b;
  if constexpr (Which == less_equal) return a <= b;
  if constexpr (Which == equal) return a == b;
  if constexpr (kIsReal<T>) {
    return Which == add ? a + b : Which == subtract ? a - b : Which == multiply ? a * b : a / b;
  } else {
    return of_integers<Which>(a, b);
  }
}

}  // namespace anyattn::program
