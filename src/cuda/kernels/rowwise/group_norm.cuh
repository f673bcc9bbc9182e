// output = activation(group_norm(x + y) * weight + bias), where y, weight and bias have a number for each plane. A
// group is too long for a block, so a warp takes one segment of a plane, and each phase leaves sums for the next.
#pragma once

#include "ptx/sync.cuh"
#include "rowwise/activation.cuh"
#include "rowwise/chunk.cuh"

namespace anyattn::kernels::group {

constexpr bool kBackward = (Config::output_use & kHasGradient) != 0;
constexpr int kChunks = GroupParams::kStep / (32 * kChunk);
using Data = Chunk<Config::x_dtype>;

DEVICE float warp_sum(float x) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

/// The positions of a chunk in its plane.
struct Positions {
  static constexpr bool kContiguous = true;
  int first, end;
  bool exists = first < end;

  DEVICE int operator[](int i) const { return first + i; }
  DEVICE bool has(int i) const { return Config::aligned ? exists : first + i < end; }
  DEVICE Floats only(const Floats& x) const {
    return Floats::of([&](int i) { return has(i) ? x[i] : 0.0f; });
  }
};

/// A warp's work. It holds one step of x, and of the output's gradient, at a time.
class Segment {
 public:
  DEVICE Segment(const GroupParams& params, u32 warp)
      : params_(params),
        index_(int(warp % params.segments)),
        plane_(int(warp / params.segments % params.planes)),
        group_(int(warp / params.segments / params.planes % params.groups)),
        batch_(int(warp / params.segments / params.planes / params.groups)),
        start_(index_ * params.segment),
        end_(start_ + length(index_)) {
    load();
  }

  DEVICE int length(int index) const { return min(params_.segment, params_.length - index * params_.segment); }
  DEVICE int length() const { return length(index_); }
  DEVICE Positions positions(int k) const { return {start_ + (32 * k + lane()) * kChunk, end_}; }
  DEVICE Floats x(int k) const { return x_[k].widened(); }
  DEVICE Floats grad(int k) const { return grad_[k].widened(); }
  DEVICE void store(const View& view, int k, const Floats& x) const {
    Data::rounded(x).store(view, batch_, group_, plane_, positions(k));
  }

  /// Whether there is another step.
  DEVICE bool advance() {
    start_ += GroupParams::kStep;
    if (start_ < end_) load();
    return start_ < end_;
  }

  template <DType Element, int Use>
  DEVICE float read(const RowOperand& operand, float otherwise) const {
    return (Use & kHasValue) == 0 ? otherwise
                                  : value_of<Element>(*row_of<Bits<Element>>(operand.value, batch_, group_, plane_));
  }

  DEVICE void leave(float* sums, float value) const {
    if (lane() == 0) sums[place(index_, plane_)] = value;
  }

  /// The sum of term(place in the sums, length) over the group's segments, for each of the group's elements.
  template <class Term>
  DEVICE float group_mean(const Term& term) const {
    float total = 0;
    for (u32 i = lane(); i < params_.segments * params_.planes; i += 32) {
      const int index = int(i / params_.planes);
      total += term(place(index, int(i % params_.planes)), float(length(index)));
    }
    return warp_sum(total) / (float(params_.length) * float(params_.planes));
  }

 private:
  DEVICE i64 place(int index, int plane) const {
    return (i64(batch_) * params_.segments + index) * params_.sums_stride + i64(group_) * params_.planes + plane;
  }

  DEVICE void load() {
    ANYATTN_EACH(k, kChunks) x_[k] = Data::load(params_.x.value, batch_, group_, plane_, positions(k));
    if constexpr (kBackward && Config::phase != kMoments) {
      ANYATTN_EACH(k, kChunks) grad_[k] = Data::load(params_.output.gradient, batch_, group_, plane_, positions(k));
    }
  }

  const GroupParams& params_;
  int index_, plane_, group_, batch_, start_, end_;
  Data x_[kChunks], grad_[kChunks];
};

/// The sums are taken about the mean of the first step, so that a large mean costs the variance no digits.
DEVICE void leave_moments(const GroupParams& params, Segment& segment, float offset) {
  float sum = 0;
  ANYATTN_EACH(k, kChunks) sum += segment.x(k).sum();
  const float pivot = warp_sum(sum) / float(min(segment.length(), GroupParams::kStep));
  float squares = sum = 0;
  do {
    ANYATTN_EACH(k, kChunks) {
      const Floats x = segment.positions(k).only(segment.x(k) + -pivot);
      sum += x.sum();
      squares += x.dot(x);
    }
  } while (segment.advance());
  sum = warp_sum(sum);
  const float rest = sum / float(segment.length());
  segment.leave(params.means, pivot + offset + rest);
  segment.leave(params.squares, warp_sum(squares) - rest * sum);
}

extern "C" __global__ void __launch_bounds__(GroupParams::kThreads)
    anyattn_group_norm(const __grid_constant__ GroupParams params) {
  ptx::let_next_kernel_start();
  const u32 warp = blockIdx.x * (GroupParams::kThreads / 32) + threadIdx.x / 32;
  if (warp >= params.warps) return;  // a block's first warp has work, and awaits the kernel before
  Segment segment(params, warp);
  const float offset = segment.read<Config::y_dtype, Config::y_use>(params.y, 0);
  if constexpr (Config::phase == kMoments) return leave_moments(params, segment, offset);

  const float weight = segment.read<Config::weight_dtype, Config::weight_use>(params.weight, 1);
  const float bias = segment.read<Config::bias_dtype, Config::bias_use>(params.bias, 0);
  ptx::await_previous_kernel();
  const float mean = segment.group_mean([&](i64 place, float length) { return params.means[place] * length; });
  const float variance = segment.group_mean([&](i64 place, float length) {
    const float distance = params.means[place] - mean;
    return params.squares[place] + length * distance * distance;
  });
  const float factor = rsqrtf((variance < 0 ? 0 : variance) + params.eps);
  float grad_mean = 0, along = 0;
  if constexpr (kBackward && Config::phase == kResults) {
    grad_mean = segment.group_mean([&](i64 place, float) { return params.weighted_sums[place]; });
    along = segment.group_mean([&](i64 place, float) { return params.weighted_dots[place]; });
  }

  float sum = 0, dot = 0;
  do {
    ANYATTN_EACH(k, kChunks) {
      const Positions positions = segment.positions(k);
      if (!positions.exists) continue;
      const Floats normed = (segment.x(k) + (offset - mean)) * factor, affine = normed * weight + bias;
      if constexpr (!kBackward) {
        segment.store(params.output.value, k, Floats::of([&](int i) { return activated(affine[i]).value; }));
        continue;
      }
      const Floats grad =
          positions.only(segment.grad(k) * Floats::of([&](int i) { return activated(affine[i]).slope; }));
      if constexpr (Config::phase == kGradientSums) {
        sum += grad.sum();
        dot += grad.dot(normed);
      } else {
        const Floats result = (grad * weight + -grad_mean + normed * -along) * factor;
        if constexpr ((Config::x_use & kHasGradient) != 0) segment.store(params.x.gradient, k, result);
        sum += positions.only(result).sum();
      }
    }
  } while (segment.advance());

  if constexpr (Config::phase == kGradientSums) {
    sum = warp_sum(sum);
    dot = warp_sum(dot);
    segment.leave(params.grad_bias, sum);
    segment.leave(params.grad_weight, dot);
    segment.leave(params.weighted_sums, sum * weight);
    segment.leave(params.weighted_dots, dot * weight);
  } else if constexpr ((Config::y_use & kHasGradient) != 0) {
    segment.leave(params.grad_y, warp_sum(sum));
  }
}

}  // namespace anyattn::kernels::group
