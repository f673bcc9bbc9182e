// The backward's consumer warpgroup that makes the queries' gradient: dQ += dS^T K, over all keys of the work tile.
//
// As a warpgroup of its own it lets the others run out of step, and keeps the traffic to global memory off their path.
#pragma once

#include "attention/hopper/backward_layout.cuh"
#include "attention/ordered_add.cuh"

namespace anyattn::kernels::hopper {

template <class Config>
class QueryConsumer {
  using Layout = BackwardLayout<Config>;
  using Shared = typename Layout::Shared;
  using Order = OrderedAdd<Config>;

 public:
  DEVICE QueryConsumer(const BackwardParams& params, Shared& shared) : params_(params), shared_(shared) {}

  DEVICE void run() {
    for (;; work_at_.advance()) {
      shared_.work_ring.wait_full(work_at_);
      const int steps = uniform(work().steps);
      if (steps < 0) break;
      Order order(work(), warp_in_group(), params_);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, scores_at_.advance()) {
        if constexpr (Order::kActive) signal_added(step, order);
        pieces_from<0>(step, order);
      }
      shared_.work_ring.release(work_at_);
      if (Order::kActive && lane() == 0) {
        ptx::wait_bulk<0>();
        ptx::fence_async_global();
        order.finish();
      }
    }
    if (Order::kActive && lane() == 0) ptx::exchange(mailbox(), kClosed);
    ptx::wait_bulk_read();
  }

  /// A signal to the next work tile takes a fence that lasts about as long as a step, so four idle lanes do it for the
  /// four warps.
  DEVICE static void forward_signals(const BackwardParams& params, Shared& shared) {
    constexpr u32 kLanes = 0xf;
    for (bool open = true; __any_sync(kLanes, open) != 0; ptx::sleep(100)) {
      const u64 message = ptx::exchange(shared.mailboxes[lane()], 0);
      open = open && message != kClosed;
      if (!open || message == 0) continue;
      ptx::fence_async_global();
      Order::deliver(message, params);
    }
  }

 private:
  static constexpr u64 kClosed = 1;

  DEVICE u64& mailbox() const { return shared_.mailboxes[warp_in_group()]; }
  DEVICE const BackwardWork<Config>& work() const { return shared_.work[work_at_.stage()]; }

  /// Runs while the step's dS is still being made.
  DEVICE void signal_added(int step, Order& order) const {
    constexpr int kPending = Layout::kKeyColumns <= 64 ? 1 : 0;  // steps this short end before their additions do
    if (lane() == 0) {
      order.look_ahead(work().first_query(step));
      ptx::wait_bulk<kPending * ceil_div(Layout::kKeyColumns, Layout::kPieceColumns)>();
      if (step > kPending) ptx::exchange(mailbox(), order.message(work().first_query(step - 1 - kPending), params_));
    }
    __syncwarp();
  }

  /// Makes the step's gradient, a few columns at a time.
  template <int Column>
  DEVICE void pieces_from(int step, Order& order) {
    constexpr int kColumns = smaller(Layout::kPieceColumns, Layout::kKeyColumns - Column);
    constexpr bool kLast = Column + kColumns == Layout::kKeyColumns;

    if constexpr (Column == 0) {
      shared_.scores_ring.wait_full(scores_at_);
    } else {
      ptx::scheduling_fence();
    }
    constexpr bool kSumsRows = Config::sums_rows && Column == 0;
    Fragment<kColumns> piece;
    Fragment<8> row_sums;
    ptx::wgmma_fence();
    const auto& grad_scores = shared_.grad_scores[scores_at_.stage()];
    const auto& keys = shared_.key_of_grad_query(work_at_.stage());
    if constexpr (kSumsRows) start_column_sums<Config::element>(row_sums, grad_scores, shared_.ones);
    start_transposed_product<Config::element>(piece, grad_scores, keys, Column);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    pin(piece);
    if constexpr (kSumsRows) pin(row_sums);
    if constexpr (kLast) shared_.scores_ring.release(scores_at_);

    if constexpr (Order::kActive && Column == 0) {
      if (lane() == 0) order.wait(work().first_query(step));
      __syncwarp();
    }
    deliver<Column>(piece, row_sums, work().first_query(step) + 16 * warp_in_group());
    if constexpr (!kLast) pieces_from<Column + kColumns>(step, order);
  }

  template <int Column, int Columns>
  DEVICE void deliver(Fragment<Columns>& piece, const Fragment<8>& row_sums, int query) {
    if constexpr (Config::one_key_tile) {
      work().store_grad_query(piece, query, {Column, Config::head_size}, params_);
    } else {
      SumBlock* sums = work().query_slab(query, params_) + Column / 8;
      auto& staged = shared_.staged[warp_in_group()];
      ptx::wait_bulk_read();
      __syncwarp();
#pragma unroll
      for (int j = 0; j < Columns / 8; ++j) staged[j].x[lane()] = piece.block(j);
      constexpr bool kSumsRows = Config::sums_rows && Column == 0;
      auto& staged_rows = shared_.staged_row_sums[kSumsRows ? warp_in_group() : 0];
      if (kSumsRows && lane() % 4 < 2)
        staged_rows[thread_row() + lane() % 2 * 8] = lane() % 2 == 0 ? row_sums[0] : row_sums[2];
      ptx::fence_async();
      __syncwarp();
      if (lane() == 0) {
        if constexpr (kSumsRows) ptx::add_bulk(work().row_sums(query, params_), staged_rows, sizeof(staged_rows));
        ptx::add_bulk(sums, staged, Columns / 8 * sizeof(SumBlock));
        ptx::commit_bulk();
      }
    }
  }

  const BackwardParams& params_;
  Shared& shared_;
  Cursor<Layout::kWorkStages> work_at_;
  Cursor<Layout::kScoreStages> scores_at_;
};

}  // namespace anyattn::kernels::hopper
