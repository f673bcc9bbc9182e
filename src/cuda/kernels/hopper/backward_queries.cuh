// The backward's warpgroup that makes the queries' gradient: dQ += dS K, over all keys of the job.
//
// As a warpgroup of its own it lets the others run out of step, and keeps the traffic to global memory off their path.
#pragma once

#include "hopper/backward_layout.cuh"

namespace anyattn::kernels::hopper {

template <class Config>
class QueryWorker {
  using Layout = BackwardLayout<Config>;
  using Shared = typename Layout::Shared;
  using Slab = SumSlab<Layout::kKeyColumns>;

 public:
  DEVICE QueryWorker(const BackwardParams& params, Shared& shared) : params_(params), shared_(shared) {}

  DEVICE void run() {
    for (;; job_at_.advance()) {
      shared_.job_ring.wait_full(job_at_);
      const int tiles = uniform(job().tiles);
      if (tiles < 0) break;
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile, scores_at_.advance()) pieces_from<0>(tile);
      shared_.job_ring.release(job_at_);
    }
    ptx::wait_bulk_read();
  }

 private:
  DEVICE const BackwardJob& job() const { return shared_.job[job_at_.stage()]; }

  /// Makes the tile's gradient, a few columns at a time.
  template <int Column>
  DEVICE void pieces_from(int tile) {
    constexpr int kColumns = smaller(Layout::kPieceColumns, Layout::kKeyColumns - Column);
    constexpr bool kLast = Column + kColumns == Layout::kKeyColumns;

    if constexpr (Column == 0) {
      shared_.scores_ring.wait_full(scores_at_);
    } else {
      ptx::scheduling_fence();
    }
    Fragment<kColumns> piece;
    ptx::wgmma_fence();
    start_transposed_product<Config::element>(piece, shared_.grad_scores[scores_at_.stage()],
                                              shared_.key[job_at_.stage()], Column);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    pin(piece);
    if constexpr (kLast) shared_.scores_ring.release(scores_at_);
    deliver<Column>(piece, (job().first_tile + tile) * kBackwardQueries + 16 * warp_in_group());
    if constexpr (!kLast) pieces_from<Column + kColumns>(tile);
  }

  template <int Column, int Columns>
  DEVICE void deliver(Fragment<Columns>& piece, int first_query) {
    if constexpr (Config::one_key_tile) {
      piece.scale_rows({params_.scale, params_.scale});
      store_fragment<Config::element, Config::head_size, Config::aligned_gradients, Column>(
          piece, params_.gradients.query, {job().batch, job().head, first_query, params_.sizes.queries});
    } else {
      const i64 matrix = job().batch * params_.sizes.heads + job().head;
      const i64 slab = matrix * (params_.schedule.query_tiles * (kBackwardQueries / 16)) + u32(first_query) / 16;
      float4* sums = reinterpret_cast<Slab*>(params_.buffers.query_sums)[slab].block[Column / 8];
      auto& staged = shared_.staged[warp_in_group()].block;
      ptx::wait_bulk_read();
      __syncwarp();
#pragma unroll
      for (int j = 0; j < Columns / 8; ++j) staged[j][lane()] = piece.block(j);
      ptx::fence_async();
      __syncwarp();
      if (lane() == 0) ptx::add_bulk(sums, staged, sizeof(SumSlab<Columns>));
    }
  }

  const BackwardParams& params_;
  Shared& shared_;
  Cursor<Layout::kJobStages> job_at_;
  Cursor<Layout::kScoreStages> scores_at_;
};

}  // namespace anyattn::kernels::hopper
