// An interpreter whose every step works on a row of numbers. For a patch of scores it first runs the steps that depend
// only on the query or only on the key. For each query in turn it then runs the others along the keys, as far as their
// operands have changed: neighbouring queries mostly share their frame or their document.
#include "cpu/attention/make_tiles.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/error.hpp"
#include "cpu/runtime/simd/portable.hpp"

namespace anyattn::cpu {
namespace {

using namespace program;

constexpr int kSide = 128;  // of a patch

/// Calls `f` with a constant for a value from `First` to `Last`.
template <auto First, auto Last, class Function>
void with_constant(decltype(First) value, const Function& f) {
  if (value == First) return f(std::integral_constant<decltype(First), First>());
  if constexpr (First != Last) with_constant<static_cast<decltype(First)>(int(First) + 1), Last>(value, f);
}

template <class Function>
void with_number(Type type, const Function& f) {
  with_constant<Type::boolean, Type::float64>(type, [&](auto kind) { f(Number<kind.value>()); });
}

struct Row {
  alignas(64) std::byte bytes[kSide * sizeof(double)];

  template <class T>
  T* as() {
    return reinterpret_cast<T*>(bytes);
  }
};

class Interpreter {
 public:
  Interpreter(const MaskProgram& program, const TilesToMake& wanted)
      : program_(program), wanted_(wanted), states_(program.steps.size()) {
    for (int place = 0; place < std::ssize(states_); ++place) {
      if (program.steps[place].is_shared || program.steps[place].varies == kByScore) for_each_query_.push_back(place);
    }
  }

  const char* fault = nullptr;

  void run_list(int64_t list) {
    const Blocks& blocks = wanted_.blocks;
    const int64_t matrix = list / blocks.rows, top = list % blocks.rows * blocks.queries;
    const int64_t words = ceil_div(blocks.keys, 32);
    for (int32_t entry = 0; entry < blocks.partial.count(list); ++entry) {
      uint32_t* tile = wanted_.tiles + blocks.tile_of(list, entry) * blocks.queries * words;
      const int64_t left = blocks.partial.column(list, entry) * blocks.keys;
      for (int64_t query = 0; query < blocks.queries; query += kSide) {
        for (int64_t key = 0; key < blocks.keys; key += kSide) {
          place_ = {matrix / blocks.heads(), matrix % blocks.heads(), top + query, left + key};
          last_ = {place_[0], place_[1], std::min(top + blocks.queries, wanted_.queries) - 1,
                   std::min(left + blocks.keys, wanted_.keys) - 1};
          run_patch(tile + query * words + key / 32, words, int(std::min<int64_t>(kSide, blocks.queries - query)),
                    int(std::min<int64_t>(kSide, 32 * words - key)));
        }
      }
    }
  }

 private:
  struct State {
    Row own, shared;  // the second repeats one query's number
    bool changed;
  };

  void run_patch(uint32_t* bits, int64_t pitch, int queries, int keys) {
    const int steps = int(states_.size());
    for_score_ = false;
    for (int place = 0; place < steps; ++place) {
      const int varies = program_.steps[place].varies;
      count_ = varies == kByQuery ? queries : varies == kByKey ? keys : std::max(queries, keys);
      if (varies != kByScore) compute(place);
    }
    for_score_ = true;
    count_ = keys;
    for (int query = 0; query < queries; ++query, bits += pitch) {
      for (const int place : for_each_query_) {
        const Step& step = program_.steps[place];
        if (step.is_shared) {
          share(place, query);
          continue;
        }
        states_[place].changed = states_[step.a].changed || states_[step.b].changed || states_[step.c].changed;
        if (states_[place].changed) compute(place);
      }
      pack(read<bool>(steps - 1, spare_[0]), bits);
    }
  }

  void share(int place, int query) {
    State& state = states_[place];
    with_number(program_.steps[place].result(), [&]<class T>(T) {
      const std::byte* bytes = state.own.bytes + query * sizeof(T);
      state.changed = query == 0 || std::memcmp(bytes, bytes - sizeof(T), sizeof(T)) != 0;
      if (state.changed) std::fill_n(state.shared.as<T>(), count_, state.own.as<T>()[query]);
    });
  }

  /// The product gathers the lowest bits of eight bytes in its highest byte.
  void pack(const bool* visible, uint32_t* bits) const {
    for (int key = 0, keys = count_; key < keys; key += 8) {
      uint64_t eight = 0;
      std::memcpy(&eight, visible + key, 8);
      reinterpret_cast<uint8_t*>(bits)[key / 8] = uint8_t(eight * 0x0102040810204080 >> 56);
    }
  }

  template <class T, class Function>
  void fill(Row& row, const Function& f) const {
    T* numbers = row.as<T>();
    for (int i = 0, count = count_; i < count; ++i) numbers[i] = T(f(i));
  }

  template <class T>
  const T* read(int place, Row& spare) {
    const Step& step = program_.steps[place];
    Row* row = for_score_ && step.is_shared ? &states_[place].shared : &states_[place].own;
    with_number(step.result(), [&]<class From>(From) {
      if constexpr (!std::is_same_v<From, T>) {
        fill<T>(spare, [from = row->as<From>()](int i) { return converted<T>(from[i]); });
        row = &spare;
      }
    });
    return row->as<T>();
  }

  int64_t checked_index(int64_t position, int64_t size) {
    if (position < -size || position >= size) fault = "has an index out of range";
    return clamped_index(position, size);
  }

  template <Type Kind>
  static Number<Kind> element(const void* array, int64_t position) {
    if constexpr (Kind == Type::float16 || Kind == Type::bfloat16) {
      using Stored = std::conditional_t<Kind == Type::float16, Float16, BFloat16>;
      return Portable<Interpreter>::read(static_cast<const Stored*>(array) + position, 1).lane[0];
    } else {
      using Stored = std::conditional_t<Kind == Type::boolean, uint8_t, Number<Kind>>;
      return Number<Kind>(static_cast<const Stored*>(array)[position]);
    }
  }

  void compute(int place) {
    const Step& step = program_.steps[place];
    const anyattn_mask_step& given = program_.given[place];
    Row& result = states_[place].own;
    if (step.operation == Operation::load) {
      const auto* positions = read<long long>(step.a, spare_[0]);
      return with_constant<Type::boolean, Type::float64>(step.type, [&](auto kind) {
        fill<Number<kind.value>>(
            result, [&](int i) { return element<kind.value>(given.data, checked_index(positions[i], given.integer)); });
      });
    }
    with_number(step.type, [&]<class T>(T) {
      if (step.operation < Operation::constant) {
        fill<T>(result, [&](int i) { return std::min(place_[given.operation] + i, last_[given.operation]); });
      } else if (step.operation == Operation::constant) {
        std::fill_n(result.as<T>(), count_, kIsReal<T> ? T(given.real) : T(given.integer));
      } else if (step.operation == Operation::index) {
        fill<T>(result, [&, positions = read<long long>(step.a, spare_[0])](int i) {
          return checked_index(positions[i], given.integer);
        });
      } else {
        calculate(step, read<T>(step.a, spare_[0]), read<T>(step.b, spare_[1]), result);
      }
    });
  }

  template <class T>
  void calculate(const Step& step, const T* a, const T* b, Row& result) {
    using enum Operation;
    if (step.operation == select)
      return fill<T>(result, [=, c = read<bool>(step.c, spare_[2])](int i) { return c[i] ? a[i] : b[i]; });
    if (!kIsReal<T> && (step.operation == divide || step.operation == floor_divide) &&
        std::count(b, b + count_, T(0)) > 0)
      fault = "divides by zero";
    with_constant<convert, shift_right>(step.operation, [&](auto which) {
      constexpr Operation kWhich = which.value;
      using Result = std::conditional_t<Step{kWhich, Type::int64}.result() == Type::boolean, bool, T>;
      fill<Result>(result, [=](int i) -> T {
        if constexpr (kWhich == convert) return a[i];
        if constexpr (kWhich == floor && kIsReal<T>) return std::floor(a[i]);
        if constexpr (kWhich == sqrt && kIsReal<T>) return std::sqrt(a[i]);
        if constexpr (kWhich == exp && kIsReal<T>) return std::exp(a[i]);
        if constexpr (kWhich == log2 && kIsReal<T>) return std::log2(a[i]);
        return combined<kWhich>(a[i], b[i]);
      });
    });
  }

  const MaskProgram& program_;
  const TilesToMake& wanted_;
  std::vector<State> states_;
  std::vector<int> for_each_query_;
  Row spare_[3]{};                           // for operands of another type
  std::array<int64_t, 4> place_{}, last_{};  // the patch's first sample, head, query and key, and its block's last
  int count_ = 0;
  bool for_score_ = false;
};

}  // namespace

void make_tiles(const MaskProgram& program, const TilesToMake& wanted, const Executor& executor) {
  if (wanted.blocks.tile_count == 0) return;
  const int64_t lists = wanted.blocks.partial.size();
  std::vector<Interpreter> workers(std::min<int64_t>(lists, executor.threads()), Interpreter(program, wanted));
  executor.for_each(lists, [&](int64_t list, int worker) { workers[worker].run_list(list); });
  for (const Interpreter& worker : workers) {
    if (worker.fault != nullptr) fail("the mask program ", worker.fault);
  }
}

}  // namespace anyattn::cpu
