// The backward's main kernel by mma.sync. One block for each job and slice; each warp owns some rows of 16 keys, and
// sums their gradients. dS goes through shared memory, and all warps share out dQ.
//
// A block makes one slice of each gradient's channels. It still needs the whole K Q^T and V dO^T, so with several
// slices it streams all four operands, with its own slice last. Config holds an mma::Tuning and what plan.cpp adds.
#pragma once

#include "backward_step.cuh"
#include "deposit.cuh"
#include "mma/tile.cuh"
#include "ordering.cuh"

namespace anyattn::kernels::mma {

template <class Config>
class Backward {
  static constexpr int kThreads = 32 * Config::warps;
  static constexpr int kCount = Config::tile_keys / 16 / Config::warps;
  static constexpr int kSlices = Config::slices;
  static constexpr bool kSliced = kSlices > 1;

  static constexpr bool kLate = makes_grad_query_late(Config::stages, kSlices);
  /// float32 scores must be summed in the forward's order. Then a step loads the block's own slice once more.
  static constexpr bool kInOrder = kSliced && Config::element == DType::float32;
  static constexpr int kItems = kSlices + int(kInOrder);

  static constexpr int kPairs = quantised_pairs(Config::head_size);

  using Job = BackwardJob<Config>;
  using Step = BackwardStep<Config, true>;
  using Order = Ordering<Config>;
  using Scores = Fragment<Config::tile_queries>;
  using KeyTile = Tile<Config::element, Config::tile_keys, slice_width(Config::head_size, kSlices)>;
  using ValueTile = Tile<Config::element, Config::tile_keys, slice_width(Config::value_size, kSlices)>;

  static constexpr int kDepositTokens = Config::element == DType::float32 ? kFloatDepositTokens : 0;
  using KeyDeposits = LocalDeposits<kDepositTokens, kCount, KeyTile::columns>;
  using ValueDeposits = LocalDeposits<kDepositTokens, kCount, ValueTile::columns>;

  // For dQ the warps form a grid, with as square a piece each as the tile allows. The last piece of a row may reach
  // past the slice; it then reads the start of the next row, and those results are dropped.
  static constexpr int kQueryCount = KeyTile::columns * Config::tile_queries >= 1024 * Config::warps ? 2 : 1;
  static constexpr int kWarpsDown = Config::tile_queries / 16 / kQueryCount;
  static constexpr int kPieceColumns = slice_width(KeyTile::columns, Config::warps / kWarpsDown);

  /// What K Q^T is made of in 8 bits. These are never sliced.
  struct Factors {
    Tile<DType::int8, Config::tile_keys, kPairs> key_bytes;
    Tile<DType::int8, Config::tile_queries, kPairs> query_bytes[Config::stages];
    alignas(16) float key_scales[Config::tile_keys];
    alignas(16) float query_scales[Config::stages][kStatisticsRows];
  };

  struct Shared : Either<Config::int8, Factors, Nothing> {
    KeyTile key[kSliced ? Config::stages : 1];
    ValueTile value[kSliced ? Config::stages : 1];
    Tile<Config::element, Config::tile_queries, KeyTile::columns> query[Config::stages];
    Tile<Config::element, Config::tile_queries, ValueTile::columns> grad_output[Config::stages];
    Tile<Config::element, Config::tile_keys, Config::tile_queries> grad_scores[kLate ? 2 : 1];
    RowStatistics statistics[Config::stages];
    alignas(16) u32 ticket;
  };
  static_assert(sizeof(Shared) == Config::shared_bytes);

 public:
  DEVICE static void run(const BackwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    ptx::follow_previous_kernel();
    u32 index = blockIdx.x;
    if constexpr (Order::kActive) {  // blocks may start in any order, but jobs must not
      if (threadIdx.x == 0) shared.ticket = atomicAdd(params.buffers.counters, 1);
      __syncthreads();
      index = shared.ticket;
    }
    Backward(params, shared, index).work();
  }

 private:
  DEVICE Backward(const BackwardParams& params, Shared& shared, u32 index)
      : params_(params),
        shared_(shared),
        job_(Job::at(index / kSlices, params)),
        slice_(int(index % kSlices)),
        order_(job_, slice_, params) {}

  DEVICE static int first_row(int m = 0) { return (int(threadIdx.x / 32) * kCount + m) * 16; }
  DEVICE Span key_channels() const { return slice_channels<Config::head_size, kSlices>(slice_); }

  DEVICE Span value_channels() const { return slice_channels<Config::value_size, kSlices>(slice_); }

  DEVICE void load_keys(int stage, const Span& key_part, const Span& value_part) const {
    // A hidden key's weight is 0, but 0 times a NaN or an overflow in its row of K or V would still spoil dQ.
    const auto visible = [&](int key) {
      return !Config::key_mask || job_.mask(params_).key_bias()[key] != -infinity();
    };
    const int key_head = job_.key_head(params_);

    const Span keys{job_.first_key, params_.scoring.sizes.keys};
    shared_.key[stage].template load<kThreads>(params_.key, {job_.batch, key_head, keys, key_part}, visible);
    shared_.value[stage].template load<kThreads>(params_.value, {job_.batch, key_head, keys, value_part}, visible);
  }

  DEVICE void load_key_bytes() const {
    const Span keys{job_.first_key, params_.scoring.sizes.keys};
    shared_.key_bytes.template load<kThreads>(params_.quantised.key.bytes,
                                              {job_.batch, job_.key_head(params_), keys, {0, kPairs}});
    start_copying<kThreads>(shared_.key_scales, job_.key_scales(params_));
  }

  DEVICE void load(u32 item, int stage, bool wanted) const {
    const Sizes& sizes = params_.scoring.sizes;
    const bool last = item % kItems == kItems - 1;
    const int slice = kInOrder ? (last ? slice_ : int(item % kItems)) : int((slice_ + 1 + item) % kSlices);
    const Span key_part = slice_channels<Config::head_size, kSlices>(slice);
    const Span value_part = slice_channels<Config::value_size, kSlices>(slice);
    if constexpr (kSliced) load_keys(stage, key_part, value_part);
    const Span queries{job_.first_query(int(item / kItems)), wanted ? sizes.queries : 0};
    shared_.query[stage].template load<kThreads>(params_.query, {job_.batch, job_.head, queries, key_part});
    shared_.grad_output[stage].template load<kThreads>(params_.grad_output,
                                                       {job_.batch, job_.head, queries, value_part});
    if (!last) return;
    start_copying<kThreads>(shared_.statistics[stage], job_.statistics(queries.first, params_));
    if constexpr (Config::int8) {
      shared_.query_bytes[stage].template load<kThreads>(params_.quantised.query.bytes,
                                                         {job_.batch, job_.head, queries, {0, kPairs}});
      start_copying<kThreads>(shared_.query_scales[stage], job_.query_scales(queries.first, params_));
    }
  }

  DEVICE Step step_at(int step, int stage, int m) const {
    Step result{params_, job_, shared_.statistics[stage], step, first_row(m)};
    if constexpr (Config::int8) {
      result.query_scales = shared_.query_scales[stage];
      result.key_scales = shared_.key_scales;
    }
    return result;
  }

  /// A dense mask may hide a key from only some queries. Those that see a NaN have it in their lse, so it can go all
  /// the same. Each warp cleans the rows that it owns.
  DEVICE static void remove_nans(KeyTile& keys) {
    auto* runs = reinterpret_cast<uint4*>(keys.data + first_row() * KeyTile::pitch);
    __syncwarp();
    for (int i = lane(); i < int(16 * kCount * KeyTile::pitch * sizeof(keys.data[0]) / 16); i += 32)
      runs[i] = without_nans<KeyTile::Engine::stored>(runs[i]);
    __syncwarp();
  }

  DEVICE void add_grad_query(const KeyTile& keys, int step) const {
    const int first_query = job_.first_query(step);
    const int warp = int(threadIdx.x / 32);
    const int row = warp % kWarpsDown * 16 * kQueryCount;
    const int column = warp / kWarpsDown * kPieceColumns;
    constexpr bool kEven = !kSliced && kPieceColumns * (Config::warps / kWarpsDown) == Config::head_size;
    const int first = key_channels().first + column;
    const Span channels{first, kEven ? first + kPieceColumns : key_channels().end};
    if (channels.first >= channels.end) return;

    Fragment<kPieceColumns> piece[kQueryCount] = {};
    Fragment<8> row_sums[kQueryCount] = {};
    add_column_products(piece, shared_.grad_scores[kLate ? step % 2 : 0], row, keys, column,
                        [&](int m, const auto& operand) {
                          if constexpr (Config::centred) KeyTile::Engine::add_row_sums(row_sums[m], operand);
                        });
#pragma unroll
    for (int m = 0; m < kQueryCount; ++m) {
      if (Config::centred && first == 0)
        job_.add_row_sums(quad_sum(row_sums[m][0]), quad_sum(row_sums[m][2]), first_query + row + 16 * m, params_);
      if constexpr (Config::one_key_tile) {
        job_.store_grad_query(piece[m], first_query + row + 16 * m, channels, params_);
      } else {
        add_to_slab(piece[m], job_.query_slab(first_query + row + 16 * m, params_), channels);
      }
    }
    if constexpr (Order::kActive) __threadfence();
  }

  DEVICE void work() const {
    if (!kSliced && job_.steps > 0) load_keys(0, key_channels(), value_channels());
    if constexpr (Config::int8) {
      if (job_.steps > 0) load_key_bytes();
    }
    const auto load_item = [&](u32 item, int stage, bool wanted) { load(item, stage, wanted); };
    Pipeline<Config::stages, !kSliced, decltype(load_item)> pipeline(job_.steps * kItems, load_item);
    Fragment<KeyTile::columns> grad_key[kCount] = {};
    Fragment<ValueTile::columns> grad_value[kCount] = {};
    typename KeyDeposits::Memory key_memory;
    typename ValueDeposits::Memory value_memory;
    KeyDeposits key_deposits(key_memory);
    ValueDeposits value_deposits(value_memory);
    // Half of the warps make a late dQ first and half last, so that some multiply while others take exponentials.
    const bool first_half = threadIdx.x < kThreads / 2;

#pragma unroll 1
    for (int step = 0; step < job_.steps; ++step) {
      Scores scores[kCount];
#pragma unroll
      for (Scores& x : scores) clear<Operands<Config>::of_scores>(x);
      Scores grad_scores[kCount] = {};
      const auto add_grad_weights = [&] {
        add_row_products<kCount>(grad_scores, shared_.value[kSliced ? pipeline.stage() : 0], first_row(),
                                 shared_.grad_output[pipeline.stage()]);
      };
#pragma unroll 1
      for (int item = 0; item < kItems; ++item) {
        if (item > 0) pipeline.end();
        pipeline.begin();
        if (item == kSlices) break;
        if (kLate && step > 0 && first_half) add_grad_query(shared_.key[0], step - 1);
        if constexpr (!Config::int8) {
          add_row_products<kCount>(scores, shared_.key[kSliced ? pipeline.stage() : 0], first_row(),
                                   shared_.query[pipeline.stage()]);
        }

        if constexpr (kSliced) add_grad_weights();
      }
      const int stage = pipeline.stage();
      if constexpr (Config::int8)
        add_row_products<kCount>(scores, shared_.key_bytes, first_row(), shared_.query_bytes[stage]);
      pipeline.load_next();
      KeyTile& keys = shared_.key[kSliced ? stage : 0];
      if (Config::dense_mask && (kSliced || step == 0)) remove_nans(keys);
      if (Order::kActive && threadIdx.x == 0 && step > int(kLate)) order_.pass(job_.first_query(step - 1 - int(kLate)));

      const auto step_of = [&](int m) { return step_at(step, stage, m); };
      Scores value_weights[kCount];
      const auto weigh = [&](bool careful) {
#pragma unroll
        for (int m = 0; m < kCount; ++m) step_of(m).weigh(scores[m], value_weights[m], careful);
      };
      // Making V dO^T in both branches lets the assembler mix it with the exponentials.
      if (step_of(0).needs_care(shared_.statistics[stage].extreme) || job_.partial != 0) {
        weigh(true);
        if constexpr (!kSliced) add_grad_weights();
      } else {
        weigh(false);
        if constexpr (!kSliced) add_grad_weights();
      }
      LeftOperand<EngineFor<Config::element>, kCount, Config::tile_queries> rounded_weights, rounded_grad_scores;
#pragma unroll
      for (int m = 0; m < kCount; ++m) {
        rounded_weights.set(m, Step::kTwoWeights ? value_weights[m] : scores[m]);
        step_of(m).differentiate(grad_scores[m], [&](int i) { return scores[m][i]; });
        if (slice_ == 0) step_of(m).add_to_mask(grad_scores[m]);
        rounded_grad_scores.set(m, grad_scores[m]);
        shared_.grad_scores[kLate ? stage : 0].store(first_row(m), grad_scores[m]);
      }
      add_products(grad_value, rounded_weights, shared_.grad_output[stage]);
      add_products(grad_key, rounded_grad_scores, shared_.query[stage]);

      if (kLate && step > 0 && !first_half) add_grad_query(keys, step - 1);
      if (threadIdx.x == 0) order_.wait(job_.first_query(step));
      if constexpr (!kLate) __syncthreads();
      if constexpr (!kSliced) pipeline.template end<true>();
      if constexpr (!kLate) add_grad_query(keys, step);
      if constexpr (kSliced) pipeline.end();
      key_deposits.template take_if_due<Config::tile_queries>(step, grad_key);
      value_deposits.template take_if_due<Config::tile_queries>(step, grad_value);
    }
    key_deposits.withdraw(grad_key);
    value_deposits.withdraw(grad_value);
    if (kLate && job_.steps > 0) {
      __syncthreads();
      add_grad_query(shared_.key[0], job_.steps - 1);
    }

    if constexpr (Order::kActive) {
      __syncthreads();
      if (threadIdx.x == 0) order_.finish();
    }
#pragma unroll
    for (int m = 0; m < kCount; ++m) {
      job_.deliver_grad_key(grad_key[m], first_row(m), key_channels(), params_);
      job_.deliver_grad_value(grad_value[m], first_row(m), value_channels(), params_);
    }
  }

  const BackwardParams& params_;
  Shared& shared_;
  Job job_;
  int slice_;
  Order order_;
};

extern "C" __global__ void __launch_bounds__(32 * Config::warps, Config::blocks)
    anyattn_mma_backward(const __grid_constant__ BackwardParams params) {
  Backward<Config>::run(params);
}

}  // namespace anyattn::kernels::mma
