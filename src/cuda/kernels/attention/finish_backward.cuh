// Runs after the backward's main kernel: rounds the float32 sums into the gradients. Two blocks for every 64 summed
// keys, then one for every 64 queries, last head first as that is still in L2. Each warp converts one slab.
#pragma once

#include "attention/params.hpp"
#include "attention/quantise/quantised.cuh"
#include "attention/visibility/element_mask.cuh"
#include "common/sums.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

/// A row of dS sums to its grad_lse, so dQ = scale (dS (K - centre) + grad_lse centre). Rounding errors in dS and delta
/// then meet only the centred keys. The main kernel either read those, or summed the rows of dS as it rounded them.
class CentreTerm {
 public:
  DEVICE CentreTerm(const BackwardParams& params, const Place& place, i64 first_row) {
    const Sizes& sizes = params.scoring.sizes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = thread_row() + 8 * half;
      const int query = min(place.tokens.first + row, sizes.queries - 1);
      const i64 at = i64(place.batch * sizes.heads + place.head) * sizes.queries + query;
      const float grad_lse = params.grad_lse != nullptr && params.lse[at] != -infinity() ? params.grad_lse[at] : 0.f;
      float row_sum = 0;
#pragma unroll
      for (int copy = 0; copy < (Config::sums_rows ? Config::query_copies : 0); ++copy)
        row_sum += params.buffers.row_sums[first_row + row + copy * params.buffers.summed_queries];
      weight_[half] = params.scoring.scale * (grad_lse - row_sum);
      centre_[half] = params.key_centres + centre_offset<Config::head_size>(params.scoring, place.batch,
                                                                            place.head / sizes.gqa_group, query);
    }
  }

  template <int Columns>
  DEVICE void operator()(Fragment<Columns>& x, int first) const {
    if (!any_lane(weight_[0] != 0 || weight_[1] != 0)) return;
#pragma unroll
    for (int i = 0; i < Fragment<Columns>::size; ++i) {
      if (first + i / 4 * 8 < Config::head_size)
        x[i] = fmaf(weight_[half_of(i)], of_column(centre_[half_of(i)] + first, i), x[i]);
    }
  }

 private:
  float weight_[2];
  const float* centre_[2];
};

/// The slabs that hold parts of the same sums.
struct Copies {
  int count;
  i64 rows_apart;
};

/// Adds up the copies of the slab that starts at `row`.
template <int Width, bool Centred = false>
DEVICE void convert(float* sums, i64 row, Copies copies, float factor, const View& view, Place place,
                    const BackwardParams& params) {
  constexpr int kColumns = smaller(round_up(Width, 8), 128);
#pragma unroll 1
  for (int first = 0; first < Width; first += kColumns) {
    Fragment<kColumns> x{};
#pragma unroll 1
    for (int copy = 0; copy < copies.count; ++copy) {
      const SumBlock* slab = slab_at<Width>(sums, row + copy * copies.rows_apart);
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        const float4 four = slab[min(first / 8 + j, ceil_div(Width, 8) - 1)].read();
        x[4 * j] += four.x;
        x[4 * j + 1] += four.y;
        x[4 * j + 2] += four.z;
        x[4 * j + 3] += four.w;
      }
    }
    x.scale_rows({factor, factor});
    if (Centred && (Config::sums_rows || params.grad_lse != nullptr)) CentreTerm(params, place, row)(x, first);
    place.channels = {first, Width};
    store_fragment<Config::element, Config::aligned>(x, view, place);
  }
}

extern "C" __global__ void __launch_bounds__(128)
    anyattn_finish_backward(const __grid_constant__ BackwardParams params) {
  const Sizes& sizes = params.scoring.sizes;
  const BackwardSchedule& schedule = params.schedule;
  const BackwardBuffers& buffers = params.buffers;
  ptx::follow_previous_kernel();
  const float checked = offsets_factor(params.scoring);

  if (blockIdx.x / 2 < buffers.summed_keys / 64) {
    const u32 block = blockIdx.x / 2;
    const int slot = int(block / (Config::tile_keys / 64));
    const int row_in_tile = int(block % (Config::tile_keys / 64)) * 64 + 16 * warp_in_group();
    const int matrix = (schedule.unsplit + slot) / schedule.key_tiles;
    const int first_key = (schedule.unsplit + slot) % schedule.key_tiles * Config::tile_keys + row_in_tile;
    const int key_heads = sizes.heads / sizes.gqa_group;
    const Place place{matrix / key_heads, matrix % key_heads, {first_key, sizes.keys}};
    const i64 row = i64(slot) * schedule.copies * Config::tile_keys + row_in_tile;
    const Copies copies{schedule.copies, Config::tile_keys};
    if (first_key >= sizes.keys) return;
    if (blockIdx.x % 2 == 0) {
      convert<Config::head_size>(buffers.key_sums, row, copies, checked, params.grad_key, place, params);
    } else {
      convert<Config::value_size>(buffers.value_sums, row, copies, checked, params.grad_value, place, params);
    }
  } else {
    const int block = int(gridDim.x - 1 - blockIdx.x);
    const int matrix = block / buffers.row_blocks;
    const int first_query = block % buffers.row_blocks * 64 + 16 * warp_in_group();
    const Place place{matrix / sizes.heads, matrix % sizes.heads, {first_query, sizes.queries}};
    const float factor = checked * params.scoring.scale / (Config::centred_keys ? kCentredKeyFactor : 1.f);
    const Copies copies{Config::query_copies, buffers.summed_queries};
    convert<Config::head_size, Config::centred_keys || Config::sums_rows>(
        buffers.query_sums, i64(block) * 64 + 16 * warp_in_group(), copies, factor, params.grad_query, place, params);
  }
}

}  // namespace anyattn::kernels
