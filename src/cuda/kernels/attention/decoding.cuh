// The forward for very few queries, whose time goes into reading the keys and values. A work tile holds rows of all the
// query heads that share a key head. Its warps, in one block or several, take turns along the keys, and merge their
// sums at the end.
//
// No other warp needs what one reads, so keys and values go straight into the registers of mma.sync, 16 bytes a lane.
// That permutes the channels, which is harmless as long as both sides of a product agree. The output is made
// transposed, O^T += V^T P^T, so that 8 rows fill a product. The caller's mask is read in place, and a key that it
// hides from all rows is never loaded.
#pragma once

#include "attention/combined_run.cuh"
#include "attention/decoding_params.hpp"

namespace anyattn::kernels {

template <class Config>
class Decoding {
  using Run = CombinedRun<Config>;
  using Scores = Fragment<kDecodingKeys>;
  using MaskBits = Bits<Config::mask_element>;

  static constexpr DType kElement = Config::element;
  static constexpr bool kMasked = Config::key_mask || Config::dense_mask;
  static constexpr int kHalves = Config::rows / 8;
  static constexpr int kBlocks = kDecodingKeys / 8;

  // A lane holds every fourth run of 8 channels of a query or a key, and every eighth run of a value.
  static constexpr int kKeyRuns = ceil_div(Config::head_size, 8);
  static constexpr int kKeyChunks = ceil_div(kKeyRuns, 4);
  static constexpr int kValueChunks = ceil_div(Run::kRuns, 8);

 public:
  DEVICE explicit Decoding(const DecodingParams& params) : params_(params) {
    const Divisor& splits = params.results.partials.splits;
    const u32 work_tile = splits.quotient(blockIdx.x);
    const u32 key_matrix = params.row_tiles.quotient(work_tile);
    split_ = int(splits.remainder(blockIdx.x));
    first_row_ = int(params.row_tiles.remainder(work_tile)) * Config::rows;
    batch_ = int(params.key_heads.quotient(key_matrix));
    key_head_ = int(params.key_heads.remainder(key_matrix));
#pragma unroll
    for (int half = 0; half < kHalves; ++half)
      mask_rows_[half] = ptx::indivisible(row_of<MaskBits>(params.mask, batch_, own(half).head, own(half).query));
    key_start_ = ptx::indivisible(row_of<u16>(params.key, batch_, key_head_, thread_row()) + 8 * (lane() % 4));
    value_start_ = ptx::indivisible(row_of<u16>(params.value, batch_, key_head_, thread_column()) + 8 * thread_row());
  }

  DEVICE void run() {
    const int stride = int(params_.results.partials.splits.value) * warps() * kDecodingKeys;
    int first_key = (split_ * warps() + warp()) * kDecodingKeys;
    ptx::follow_previous_kernel();

    load_mask(first_key);
    load_queries();
    find_visible(first_key);
    load_keys(first_key);
    load_values(first_key);
    load_mask(first_key + stride);
#pragma unroll 1
    for (; first_key < params_.keys; first_key += stride) {
      Scores scores = masked_scores();
      find_visible(first_key + stride);
      load_keys(first_key + stride);
      load_mask(first_key + 2 * stride);
      ptx::scheduling_fence();  // or the assembler starts those loads only after the softmax
      add_values(scores);
      load_values(first_key + stride);
    }
    merge_warps();
  }

 private:
  struct Row {
    int head, query;
  };

  DEVICE static int warp() { return int(threadIdx.x / 32); }
  DEVICE static int warps() { return int(blockDim.x / 32); }

  /// The last row stands in for those past it.
  DEVICE Row row_at(int index) const {
    const int row = min(first_row_ + index, params_.rows - 1);
    return {key_head_ * params_.group + int(params_.queries.quotient(row)), int(params_.queries.remainder(row))};
  }
  DEVICE Row own(int half) const { return row_at(thread_row() + 8 * half); }

  /// Calls f(i) for the elements of Scores that lie in the work tile's rows.
  template <class Visitor>
  DEVICE static void for_each_score(const Visitor& f) {
#pragma unroll
    for (int i = 0; i < Scores::size; ++i) {
      if (half_of(i) < kHalves) f(i);
    }
  }

  /// Whether position lets a score be seen.
  DEVICE bool is_inside(int i, int first_key) const {
    const Row row = own(half_of(i));
    const int key = first_key + thread_column() + column_of(i);
    const bool in_band = !Config::banded || (key >= row.query - params_.left && key <= row.query + params_.right);
    return key < params_.keys && in_band;
  }

  DEVICE void load_mask(int first_key) {
    if constexpr (kMasked) {
      for_each_score([&](int i) {
        const u32 key = min(first_key + thread_column() + column_of(i), params_.keys - 1);
        mask_[i] = __ldg(mask_rows_[half_of(i)] + key * params_.mask.channel_stride);
      });
    }
  }

  /// For the step whose mask has been loaded.
  DEVICE void find_visible(int first_key) {
    u32 seen = 0;
    for_each_score([&](int i) {
      const float bias = kMasked ? bias_of<Config::mask_element>(mask_[i]) : 0.f;
      biases_[i] = is_inside(i, first_key) ? bias : -infinity();
      seen |= biases_[i] == -infinity() ? 0 : 1U << column_of(i);
    });
    const int left = min(max(params_.keys - first_key, 0), kDecodingKeys);
    visible_ = kMasked ? warp_or(seen << thread_column()) : (1U << left) - 1;
  }

  /// Every `Apart`th run of a row that has `Runs`, from `first_run` on, which lies at `start`. Zeros stand for the
  /// rest.
  template <int Apart, int Runs, int Chunks>
  DEVICE static void load_runs(uint4 (&runs)[Chunks], const u16* start, int first_run, bool wanted) {
#pragma unroll
    for (int j = 0; j < Chunks; ++j) {
      const bool exists = Apart * (j + 1) <= Runs || Apart * j + first_run < Runs;
      runs[j] = ptx::stream_global_if(wanted && exists, start + 8 * Apart * j);
    }
  }

  DEVICE void load_queries() {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Row row = own(half);
      load_runs<4, kKeyRuns>(queries_[half], row_of<u16>(params_.query, batch_, row.head, row.query) + 8 * (lane() % 4),
                             lane() % 4, true);
    }
  }

  DEVICE void load_keys(int first_key) {
    const u16* start = key_start_ + u32(first_key) * params_.key.token_stride;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      load_runs<4, kKeyRuns>(keys_[block], start + 8 * block * params_.key.token_stride, lane() % 4,
                             (visible_ >> thread_row() & 1U << 8 * block) != 0);
    }
  }

  /// Those of the keys whose scores the lane holds.
  DEVICE void load_values(int first_key) {
    const u16* start = value_start_ + u32(first_key) * params_.value.token_stride;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int key = i / 2 * 8 + i % 2;
      load_runs<8, Run::kRuns>(values_[i], start + key * params_.value.token_stride, thread_row(),
                               (visible_ >> thread_column() & 1U << key) != 0);
    }
  }

  DEVICE static u32 word(const uint4& run, int i) { return i == 0 ? run.x : i == 1 ? run.y : i == 2 ? run.z : run.w; }

  /// Each run of a query takes two products. With 8 rows, both have all of it as their left side: its first half as the
  /// upper rows, which count in the first product, and its second half as the lower rows.
  DEVICE Scores products() const {
    Scores first{};
    Scores second{};
#pragma unroll
    for (int j = 0; j < kKeyChunks; ++j) {
      const uint4& upper = queries_[0][j];
      const uint4& lower = queries_[kHalves - 1][j];
      const u32 folded[4] = {upper.x, upper.z, upper.y, upper.w};
      const u32 left[2][4] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const uint4& key = keys_[block][j];
        const u32 right[4] = {key.x, key.y, key.z, key.w};
        ptx::mma<kElement>(first.x + 4 * block, kHalves == 1 ? folded : left[0], right);
        ptx::mma<kElement>(second.x + 4 * block, kHalves == 1 ? folded : left[1], right + 2);
      }
    }
    for_each_score([&](int i) { first[i] += second[kHalves == 1 ? i + 2 : i]; });
    return first;
  }

  DEVICE Scores masked_scores() const {
    const Scores x = products();
    Scores scores{};
    for_each_score([&](int i) {
      scores[i] = Config::softcap
                      ? masked_score(tanhf(x[i] * (params_.scale / params_.softcap)), params_.softcap, biases_[i])
                      : masked_score(x[i], params_.scale, biases_[i]);
    });
    return scores;
  }

  DEVICE void add_values(Scores& scores) {
    float rescale[2];
    softmax_.online_step(scores, rescale);
    PackedFragment<kElement, kDecodingKeys> weights;
    weights.round_from(scores);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      rounded_sums_[half] *= rescale[half];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float factor = __shfl_sync(kAllLanes, rescale[half], 4 * (thread_column() + j));
#pragma unroll
        for (int i = j; i < 16 * kValueChunks; i += 2) output_[half][i] *= factor;
      }
    }
    if constexpr (Config::residual) for_each_score([&](int i) { rounded_sums_[half_of(i)] += weights.widened(i); });

#pragma unroll
    for (int pair = 0; pair < 4 * kValueChunks; ++pair) {
      const auto of_key = [&](int i) { return word(values_[i][pair / 4], pair % 4); };
      const u32 left[4] = {__byte_perm(of_key(0), of_key(1), 0x5410), __byte_perm(of_key(0), of_key(1), 0x7632),
                           __byte_perm(of_key(2), of_key(3), 0x5410), __byte_perm(of_key(2), of_key(3), 0x7632)};
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const u32 right[2] = {weights.x[half], weights.x[2 + half]};
        ptx::mma<kElement>(output_[half] + 4 * pair, left, right);
      }
    }
  }

  /// Through shared memory, which holds Partials as [row][warp].
  DEVICE void merge_warps() const {
    const int rows = min(params_.rows - first_row_, Config::rows);
    auto* sums = &shared_memory<PartialRow>();
    auto* outputs = reinterpret_cast<float*>(sums + rows * warps());
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const PartialRow row_sums{softmax_.reference(half), softmax_.finish(half).sum,
                                Config::residual ? quad_sum(rounded_sums_[half]) : 0.f};
      if (const int row = thread_row() + 8 * half; row < rows && lane() % 4 == 0)
        sums[row * warps() + warp()] = row_sums;
#pragma unroll
      for (int j = 0; j < 2 * kValueChunks; ++j) {
        const int row = thread_column() + j % 2 + 8 * half;
        const int run = thread_row() + j / 2 * 8;
        Run part;
#pragma unroll
        for (int i = 0; i < 8; ++i) part.output[i] = output_[half][j / 2 * 16 + 2 * i + j % 2];
        if (row < rows && run < Run::kRuns) part.store_output(outputs, row * warps() + warp(), run);
      }
    }
    __syncthreads();

#pragma unroll 1
    for (u32 item = threadIdx.x; item < rows * Run::kRuns; item += blockDim.x) {
      const int row = int(item / Run::kRuns);
      const int run = int(item % Run::kRuns);
      Run total;
#pragma unroll 4
      for (int i = 0; i < warps(); ++i)
        total.row.reference = fmaxf(total.row.reference, sums[row * warps() + i].reference);
#pragma unroll 4
      for (int i = 0; i < warps(); ++i) total.add_lower(Run::load(sums, outputs, row * warps() + i, run));
      store(total, row_at(row), run);
    }
  }

  DEVICE void store(Run& total, const Row& row, int run) const {
    const CombineParams& results = params_.results;
    const Partials& partials = results.partials;
    if (partials.splits.value == 1) return total.finish(results, batch_, row.head, row.query, run);
    const i64 at =
        (i64(batch_ * results.heads + row.head) * results.queries + row.query) * partials.splits.value + split_;
    if (run == 0) partials.rows[at] = total.row;
    total.store_output(partials.outputs, at, run);
  }

  const DecodingParams& params_;
  int batch_, key_head_, first_row_, split_;
  const u16* key_start_;  // of the lane's first run, for the first step of all
  const u16* value_start_;
  const MaskBits* mask_rows_[kHalves];

  uint4 queries_[kHalves][kKeyChunks];
  uint4 keys_[kBlocks][kKeyChunks];
  uint4 values_[2 * kBlocks][kValueChunks];
  MaskBits mask_[Scores::size] = {};
  Scores biases_{};  // -inf where a score is hidden
  u32 visible_ = 0;  // a bit for each of the step's keys that some row sees

  Softmax<kElement> softmax_;
  float rounded_sums_[kHalves] = {};
  float output_[kHalves][16 * kValueChunks] = {};  // [chunk][channel of the run][row, of the lane's two]
};

extern "C" __global__ void __launch_bounds__(32 * kDecodingWarps, Config::blocks)
    anyattn_decoding(const __grid_constant__ DecodingParams params) {
  Decoding<Config>(params).run();
}

}  // namespace anyattn::kernels
