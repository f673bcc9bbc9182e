// What the tests of the cpu back end share: a run on each instruction set, the tolerance, and random calls.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "reference.hpp"
#include "system.hpp"

namespace anyattn::test {

class Cpu : public testing::TestWithParam<std::tuple<std::string, anyattn_dtype>> {
 protected:
  void SetUp() override;

  static anyattn_dtype dtype() { return std::get<1>(GetParam()); }

 private:
  Variable target_{"ANYATTN_CPU_TARGET", std::get<0>(GetParam())};
};

std::string case_name(const testing::TestParamInfo<Cpu::ParamType>& info);

/// The largest and the root-mean-square size of some numbers. A NaN makes the second NaN.
struct Spread {
  double largest = 0, typical = 0;
};

/// Of values - expected, where equal infinities agree.
Spread errors(const Values& values, const Values& expected);
double typical_size(const Values& values);

/// The "exact" promise: at most twice the error of plain operations, plus a floor of the dtype's rounding.
void expect_close(const char* name, const Array& array, const Values& exact, const Values& plain, anyattn_dtype dtype);

/// Runs the forward and the backward, and holds every result to that promise.
void expect_exact(TestCall& call);

/// The output, and the gradients of the query, the key and the value.
std::array<Values, 4> run(TestCall& call);

/// Draws the sizes, the layout, the threads, the band, the scale, the soft cap and the gradient of the lse.
TestCall random_call(anyattn_dtype dtype, unsigned seed, int64_t most_batches = 2);

/// The scores' shape, with some axes drawn to be 1.
Index random_mask_shape(TestCall& call);
void add_random_mask(TestCall& call, anyattn_dtype type);
void pack_randomly(TestCall& call);

/// Like a trained model's: four large channels in the queries and keys, and offsets that all keys and all values share.
void make_offset_inputs(TestCall& call);

}  // namespace anyattn::test
