// What a block of the mma backward loads and computes. It makes one slice of each gradient's channels for one job. Each
// warp owns some rows of 16 keys, and sums their gradients. dS goes through shared memory, and all warps share out dQ.
// Config holds an mma::Tuning and what plan.cpp adds.
#pragma once

#include "attention/backward_step.cuh"
#include "attention/mma/tile.cuh"
#include "attention/ordering.cuh"

namespace anyattn::kernels::mma {

template <class Config>
class BackwardBlock {
 public:
  static constexpr int kThreads = 32 * Config::warps;
  static constexpr int kCount = Config::tile_keys / 16 / Config::warps;
  static constexpr int kSlices = Config::slices;
  static constexpr bool kSliced = kSlices > 1;
  static constexpr bool kLate = makes_grad_query_late(Config::stages, kSlices);
  static constexpr int kPairs = quantised_pairs(Config::head_size);

  using Job = BackwardJob<Config>;
  using Step = BackwardStep<Config, true>;
  using Order = Ordering<Config>;
  using Scores = Fragment<Config::tile_queries>;
  using KeyTile = Tile<Config::element, Config::tile_keys, slice_width(Config::head_size, kSlices)>;
  using ValueTile = Tile<Config::element, Config::tile_keys, slice_width(Config::value_size, kSlices)>;

  /// A step's P and dS, ready to be multiplied.
  struct Weights {
    LeftOperand<EngineFor<Config::element>, kCount, Config::tile_queries> of_values, of_keys;
  };

  struct Sums {
    Fragment<KeyTile::columns> keys[kCount];
    Fragment<ValueTile::columns> values[kCount];
  };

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

  DEVICE BackwardBlock(const BackwardParams& params, Shared& shared, u32 index)
      : params_(params),
        shared_(shared),
        job_(Job::at(index / kSlices, params)),
        slice_(int(index % kSlices)),
        order_(job_, slice_, params) {}

  DEVICE const Job& job() const { return job_; }
  DEVICE int slice() const { return slice_; }

  DEVICE void load_keys(int stage, int slice) const { load_rows(shared_.key[stage], params_.key, key_channels(slice)); }
  DEVICE void load_values(int stage, int slice) const {
    load_rows(shared_.value[stage], params_.value, value_channels(slice));
  }

  DEVICE void load_key_bytes() const {
    const Span keys{job_.first_key, params_.scoring.sizes.keys};
    shared_.key_bytes.template load<kThreads>(params_.quantised.key.bytes,
                                              {job_.batch, job_.key_head(params_), keys, {0, kPairs}});
    start_copying<kThreads>(shared_.key_scales, job_.key_scales(params_));
  }

  /// The step's Q and dO; with `statistics`, also all else that `differentiate` needs.
  DEVICE void load_queries(int stage, int step, int slice, bool statistics, bool wanted = true) const {
    const Span queries{job_.first_query(step), wanted ? params_.scoring.sizes.queries : 0};
    shared_.query[stage].template load<kThreads>(params_.query, {job_.batch, job_.head, queries, key_channels(slice)});
    shared_.grad_output[stage].template load<kThreads>(params_.grad_output,
                                                       {job_.batch, job_.head, queries, value_channels(slice)});
    if (!statistics) return;
    start_copying<kThreads>(shared_.statistics[stage], job_.statistics(queries.first, params_));
    if constexpr (Config::int8) {
      shared_.query_bytes[stage].template load<kThreads>(params_.quantised.query.bytes,
                                                         {job_.batch, job_.head, queries, {0, kPairs}});
      start_copying<kThreads>(shared_.query_scales[stage], job_.query_scales(queries.first, params_));
    }
  }

  /// A dense mask may hide a key from only some queries. Those that see a NaN have it in their lse, so it can go all
  /// the same. Each warp cleans the rows that it owns.
  DEVICE void remove_nans(int stage) const {
    KeyTile& keys = shared_.key[resident(stage)];
    auto* runs = reinterpret_cast<uint4*>(keys.data + first_row() * KeyTile::pitch);
    __syncwarp();
    for (int i = lane(); i < int(16 * kCount * KeyTile::pitch * sizeof(keys.data[0]) / 16); i += 32)
      runs[i] = without_nans<KeyTile::Engine::stored>(runs[i]);
    __syncwarp();
  }

  /// Adds K Q^T over the stage's channels; in 8 bits, over all.
  DEVICE void add_scores(Scores (&x)[kCount], int stage) const {
    if constexpr (Config::int8) {
      add_row_products<kCount>(x, shared_.key_bytes, first_row(), shared_.query_bytes[stage]);
    } else {
      add_row_products<kCount>(x, shared_.key[resident(stage)], first_row(), shared_.query[stage]);
    }
  }

  /// Adds V dO^T over the stage's channels.
  DEVICE void add_grad_weights(Scores (&x)[kCount], int stage) const {
    add_row_products<kCount>(x, shared_.value[resident(stage)], first_row(), shared_.grad_output[stage]);
  }

  /// Takes K Q^T, and V dO^T if the head is sliced or else zeros.
  DEVICE Weights differentiate(Scores (&scores)[kCount], Scores (&grad_scores)[kCount], int step, int stage) const {
    const auto step_of = [&](int m) { return step_at(step, stage, m); };
    Scores value_weights[kCount];
    const auto weigh = [&](bool careful) {
#pragma unroll
      for (int m = 0; m < kCount; ++m) step_of(m).weigh(scores[m], value_weights[m], careful);
      if constexpr (!kSliced) add_grad_weights(grad_scores, stage);
    };
    // Making V dO^T in both branches lets the assembler mix it with the exponentials.
    if (step_of(0).needs_care(shared_.statistics[stage].extreme) || job_.partial != 0) {
      weigh(true);
    } else {
      weigh(false);
    }
    Weights result;
#pragma unroll
    for (int m = 0; m < kCount; ++m) {
      result.of_values.set(m, Step::kTwoWeights ? value_weights[m] : scores[m]);
      step_of(m).differentiate(grad_scores[m], [&](int i) { return scores[m][i]; });
      if (slice_ < Config::team) step_of(m).add_to_mask(grad_scores[m]);
      result.of_keys.set(m, grad_scores[m]);
    }
    return result;
  }

  /// Adds to dK and dV, and leaves dS for `add_grad_query`.
  DEVICE void add_sums(Sums& sums, const Weights& weights, int stage) const {
    shared_.grad_scores[kLate ? stage : 0].store(first_row(), weights.of_keys);
    add_products(sums.values, weights.of_values, shared_.grad_output[stage]);
    add_products(sums.keys, weights.of_keys, shared_.query[stage]);
  }

  /// Where jobs are ordered: a barrier must follow `await_turn` before the step's `add_grad_query`, and one must follow
  /// that before `pass_turn`.
  DEVICE void await_turn(int step) {
    if (threadIdx.x == 0) order_.wait(job_.first_query(step));
  }
  DEVICE void pass_turn(int step) const {
    if (Order::kActive && threadIdx.x == 0 && step >= 0) order_.pass(job_.first_query(step));
  }

  DEVICE void add_grad_query(int step, int stage) const {
    const KeyTile& keys = shared_.key[resident(stage)];
    const int first_query = job_.first_query(step);
    const int warp = int(threadIdx.x / 32);
    const int row = warp % kWarpsDown * 16 * kQueryCount;
    const int column = warp / kWarpsDown * kPieceColumns;
    constexpr bool kEven = !kSliced && kPieceColumns * (Config::warps / kWarpsDown) == Config::head_size;
    const int first = key_channels(slice_).first + column;
    const Span channels{first, kEven ? first + kPieceColumns : key_channels(slice_).end};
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

  DEVICE void deliver(Sums& sums) {
    if constexpr (Order::kActive) {
      __syncthreads();
      if (threadIdx.x == 0) order_.finish();
    }
#pragma unroll
    for (int m = 0; m < kCount; ++m) {
      job_.deliver_grad_key(sums.keys[m], first_row(m), key_channels(slice_), params_);
      job_.deliver_grad_value(sums.values[m], first_row(m), value_channels(slice_), params_);
    }
  }

 private:
  DEVICE static int first_row(int m = 0) { return (int(threadIdx.x / 32) * kCount + m) * 16; }
  DEVICE static Span key_channels(int slice) { return slice_channels<Config::head_size, kSlices>(slice); }
  DEVICE static Span value_channels(int slice) { return slice_channels<Config::value_size, kSlices>(slice); }
  /// Keys and values stay in shared memory, unless the head is sliced.
  DEVICE static int resident(int stage) { return kSliced ? stage : 0; }

  template <class Rows>
  DEVICE void load_rows(Rows& tile, const View& view, const Span& channels) const {
    // A hidden key's weight is 0, but 0 times a NaN or an overflow in its row of K or V would still spoil dQ.
    const auto visible = [&](int key) {
      return !Config::key_mask || job_.mask(params_).key_bias()[key] != -infinity();
    };
    const Span keys{job_.first_key, params_.scoring.sizes.keys};
    tile.template load<kThreads>(view, {job_.batch, job_.key_head(params_), keys, channels}, visible);
  }

  DEVICE Step step_at(int step, int stage, int m) const {
    Step result{params_, job_, shared_.statistics[stage], step, first_row(m)};
    if constexpr (Config::int8) {
      result.query_scales = shared_.query_scales[stage];
      result.key_scales = shared_.key_scales;
    }
    return result;
  }

  const BackwardParams& params_;
  Shared& shared_;
  Job job_;
  int slice_;
  Order order_;
};

}  // namespace anyattn::kernels::mma
