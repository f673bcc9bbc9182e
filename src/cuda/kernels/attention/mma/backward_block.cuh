// What a block of the mma backward loads and computes. It makes one split of each gradient's channels for one work
// tile. Each warp owns some rows of 16 keys, and sums their gradients. dS goes through shared memory, and all warps
// share out dQ.
#pragma once

#include "attention/backward_step.cuh"
#include "attention/mma/int8_factors.cuh"
#include "attention/ordered_add.cuh"

namespace anyattn::kernels::mma {

template <class Config>
class BackwardBlock {
 public:
  static constexpr int kThreads = 32 * Config::warps;
  static constexpr bool kPaired = pairs_warps(Config::warps, Config::tile_keys);
  static constexpr int kKeyWarps = Config::warps / (kPaired ? 2 : 1);
  static constexpr int kCount = Config::tile_keys / 16 / kKeyWarps;
  static constexpr int kHeadSplits = Config::head_splits;
  static constexpr bool kSplitHead = kHeadSplits > 1;
  static constexpr bool kLate = makes_grad_query_late(Config::stages, kHeadSplits);

  using Work = BackwardWork<Config>;
  using Step = BackwardStep<Config, true>;
  using Order = OrderedAdd<Config>;
  using Scores = Fragment<Config::tile_queries>;
  using KeyTile = OperandTile<Config::element, Config::tile_keys, split_width(Config::head_size, kHeadSplits)>;
  using ValueTile = OperandTile<Config::element, Config::tile_keys, split_width(Config::value_size, kHeadSplits)>;

  /// A step's P and dS, ready to be multiplied.
  struct Weights {
    LeftOperand<EngineFor<Config::element>, kCount, Config::tile_queries> of_values, of_keys;
  };

  /// Paired warps sum a quarter of the channels of 32 keys, which takes the fewest loads.
  static constexpr int kSumCount = kPaired ? 2 : kCount, kSumParts = kPaired ? 4 : 1;
  static constexpr int kKeySums = split_width(KeyTile::columns, kSumParts);
  static constexpr int kValueSums = split_width(ValueTile::columns, kSumParts);
  struct Sums {
    Fragment<kKeySums> keys[kSumCount];
    Fragment<kValueSums> values[kSumCount];
  };

  // For a step's dQ its warps form a grid, with as square a piece each as the tile allows. The last piece of a row may
  // reach past the split; it then reads the start of the next row, and those results are dropped.
  static constexpr int kQueryCount =
      Config::tile_queries >= 32 && KeyTile::columns * Config::tile_queries >= 1024 * kKeyWarps ? 2 : 1;
  static constexpr int kWarpsDown = Config::tile_queries / 16 / kQueryCount;
  static constexpr int kPieceColumns = split_width(KeyTile::columns, kKeyWarps / kWarpsDown);

  /// With head splits, dQ's product has a tile of keys to itself, and `centre_keys` centres that.
  static constexpr bool kCentresFragments = Work::kSubtractsCentre && !kSplitHead;

  /// The operands of K Q^T and of V dO^T. In int8 they are never split.
  static constexpr bool kInt8GradWeights = Config::int8 && !kSplitHead;
  struct Int8Scores {
    Int8Factors<Config, Config::head_size> of_scores;
  };
  struct Int8GradWeights {
    Int8Factors<Config, Config::value_size> of_grad_weights;
  };
  struct Keys {
    KeyTile key[kSplitHead ? Config::stages : 1];
  };
  struct Values {
    ValueTile value[kSplitHead ? Config::stages : 1];
  };

  using ScoreTile = Tile<Config::element, Config::tile_keys, Config::tile_queries>;
  struct PairedWeights {
    ScoreTile weights[2];
  };
  struct Unpaired {};
  static_assert(!kPaired || kLate, "each warp of a pair has a stage and a tile of dS");

  /// dQ's last piece may read past the keys, so what follows them must not be written meanwhile.
  struct Shared : Either<Config::int8, Int8Scores, Nothing>,
                  Keys,
                  Either<kInt8GradWeights, Int8GradWeights, Values>,
                  BiasStages<Config>,
                  Either<kPaired, PairedWeights, Unpaired> {
    OperandTile<Config::element, Config::tile_queries, KeyTile::columns> query[Config::stages];
    OperandTile<Config::element, Config::tile_queries, ValueTile::columns> grad_output[Config::stages];
    ScoreTile grad_scores[kLate ? 2 : 1];
    RowStatistics statistics[Config::stages];
    alignas(16) u32 index;
  };
  static_assert(sizeof(Shared) == Config::shared_bytes);

  DEVICE BackwardBlock(const BackwardParams& params, Shared& shared, u32 index)
      : params_(params),
        shared_(shared),
        work_(Work::at(index / kHeadSplits, params)),
        split_(int(index % kHeadSplits)),
        order_(work_, split_, params) {
    // The assembler then knows that the loops do not diverge.
    work_.batch = uniform(work_.batch);
    work_.head = uniform(work_.head);
    work_.walk.end = uniform(work_.walk.end);
    work_.steps = uniform(work_.steps);
    work_.partial = uniform(work_.partial);
    static_assert(!Work::kSubtractsCentre || !Config::packed, "a tile has one centre");
    if constexpr (kCentresFragments) {
      const int first = piece_column() + thread_row();
#pragma unroll
      for (int j = 0; j < kPieceColumns / 8; ++j) {
        const float x = first + 8 * j < Config::head_size ? work_.centre(0, params)[first + 8 * j] : 0.f;
        centres_[j] = {x, x};
      }
    }
  }

  DEVICE const Work& work() const { return work_; }
  DEVICE int split() const { return split_; }

  DEVICE void load_keys(int stage, int split) const { load_rows(shared_.key[stage], params_.key, key_channels(split)); }
  DEVICE void load_values(int stage, int split) const {
    if constexpr (kInt8GradWeights) {
      shared_.of_grad_weights.load_keys(params_.grad_weights, work_, params_);
    } else {
      load_rows(shared_.value[stage], params_.value, value_channels(split));
    }
  }

  DEVICE void load_key_bytes() const { shared_.of_scores.load_keys(params_.quantised, work_, params_); }

  /// The step's Q and dO; with `statistics`, also all else that `differentiate` needs.
  DEVICE void load_queries(int stage, int step, int split, bool statistics, bool wanted = true) const {
    const Span queries{work_.first_query(step), wanted ? params_.scoring.sizes.queries : 0};
    shared_.query[stage].template load<kThreads>(params_.query,
                                                 {work_.batch, work_.head, queries, key_channels(split)});
    shared_.grad_output[stage].template load<kThreads>(params_.grad_output,
                                                       {work_.batch, work_.head, queries, value_channels(split)});
    if (!statistics) return;
    shared_.template load_biases<kThreads>(stage, wanted && work_.visit(step).partial, params_.scoring, work_.batch,
                                           work_.head, queries.first, work_.first_key);
    start_copying<kThreads>(shared_.statistics[stage], work_.statistics(queries.first, params_));
    if constexpr (Config::int8) shared_.of_scores.load_queries(stage, params_.quantised, queries, work_, params_);
    if constexpr (kInt8GradWeights)
      shared_.of_grad_weights.load_queries(stage, params_.grad_weights, queries, work_, params_);
  }

  /// Each warp cleans the rows that it owns.
  DEVICE void make_keys_finite(int stage) const {
    KeyTile& keys = shared_.key[resident(stage)];
    auto* runs = reinterpret_cast<uint4*>(keys.data + first_row() * KeyTile::pitch);
    __syncwarp();
    for (int i = lane(); i < int(16 * kCount * KeyTile::pitch * sizeof(keys.data[0]) / 16); i += 32)
      runs[i] = made_finite<KeyTile::Engine::stored>(runs[i]);
    __syncwarp();
  }

  /// The block's own split. Each warp takes the rows that it owns, and each lane keeps to 8 channels.
  DEVICE void centre_keys(int stage) const {
    constexpr int kRuns = KeyTile::columns / 8;
    constexpr int kRowsAtOnce = 32 / kRuns;
    const int channel = key_channels(split_).first + lane() % kRuns * 8;
    if (lane() >= kRowsAtOnce * kRuns || channel >= Config::head_size) return;
    const auto* centre = reinterpret_cast<const float2*>(work_.centre(0, params_) + channel);
    PairCentre<Config::element> centres[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) centres[i] = {centre[i].x, centre[i].y};
#pragma unroll 2
    for (int row = lane() / kRuns; row < 16 * kCount; row += kRowsAtOnce) {
      uint4& stored = shared_.key[stage].run(first_row() + row, lane() % kRuns);
      uint4 run = stored;
      centres[0].subtract_from(run.x);
      centres[1].subtract_from(run.y);
      centres[2].subtract_from(run.z);
      centres[3].subtract_from(run.w);
      stored = run;
    }
  }

  /// Adds K Q^T over the stage's channels; in 8 bits, over all.
  DEVICE void add_scores(Scores (&x)[kCount], int stage) const {
    if constexpr (Config::int8) {
      add_row_products<kCount>(x, shared_.of_scores.keys, first_row(), shared_.of_scores.queries[stage]);
    } else {
      add_row_products<kCount>(x, shared_.key[resident(stage)], first_row(), shared_.query[stage]);
    }
  }

  /// Adds V dO^T over the stage's channels.
  DEVICE void add_grad_weights(Scores (&x)[kCount], int stage) const {
    if constexpr (kInt8GradWeights) {
#pragma unroll
      for (Scores& each : x) clear<DType::int8>(each);
      add_row_products<kCount>(x, shared_.of_grad_weights.keys, first_row(), shared_.of_grad_weights.queries[stage]);
    } else {
      add_row_products<kCount>(x, shared_.value[resident(stage)], first_row(), shared_.grad_output[stage]);
    }
  }

  DEVICE auto dense_tiles(int step, int stage) const {
    return for_each_fragment<kCount>(
        [&](int m) { return work_.dense_tile(step, first_row(m), shared_.staged(stage), params_); });
  }

  /// Takes K Q^T, V dO^T if the head is split or else zeros, and the step's `dense_tiles`.
  DEVICE Weights differentiate(Scores (&scores)[kCount], Scores (&grad_scores)[kCount], const auto& dense, int step,
                               int stage) const {
    const auto step_of = [&](int m) { return step_at(step, stage, m); };
    Scores value_weights[kCount];
    const auto to_weights = [&](bool path) {
#pragma unroll
      for (int m = 0; m < kCount; ++m) step_of(m).to_weights(scores[m], value_weights[m], dense.of[m], path);
      if constexpr (!kSplitHead) add_grad_weights(grad_scores, stage);
    };
    // Making V dO^T in both branches lets the assembler mix it with the exponentials.
    const bool general =
        step_of(0).needs_general_step(shared_.statistics[stage].extreme, dense.of[0]) || work_.partial != 0;
    if (general) {
      to_weights(true);
    } else {
      to_weights(false);
    }
    Weights result;
#pragma unroll
    for (int m = 0; m < kCount; ++m) {
      result.of_values.set(m, Step::kTwoWeights ? value_weights[m] : scores[m]);
      if constexpr (kInt8GradWeights)
        shared_.of_grad_weights.scale(grad_scores[m], first_row(m), stage, work_.first_query(step));
      step_of(m).differentiate(
          grad_scores[m], [&](int i) { return scores[m][i]; }, general);
      if (split_ < Config::group_blocks) step_of(m).add_to_mask(grad_scores[m]);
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

  /// Which warp of its pair this is.
  DEVICE static int side() { return int(threadIdx.x / 32 / kKeyWarps); }

  /// Paired warps call this instead, and after a barrier the next two for each stage.
  DEVICE void share(const Weights& weights, int stage) const {
    shared_.weights[stage % 2].store(first_row(), weights.of_values);
    shared_.grad_scores[stage % 2].store(first_row(), weights.of_keys);
  }
  DEVICE void add_shared_to_values(Sums& sums, int stage, const auto&... also) const {
    add_stored_products(sums.values, shared_.weights[stage % 2], first_summed_row(), shared_.grad_output[stage],
                        summed_part() * kValueSums, also...);
  }
  DEVICE void add_shared_to_keys(Sums& sums, int stage, const auto&... also) const {
    add_stored_products(sums.keys, shared_.grad_scores[stage % 2], first_summed_row(), shared_.query[stage],
                        summed_part() * kKeySums, also...);
  }

  /// Where work tiles are ordered: a barrier must follow `await_order` before the step's `add_grad_query`, and one must
  /// follow that before `signal_added`.
  DEVICE void await_order(int step) {
    if (threadIdx.x == 0) order_.wait(work_.first_query(step));
  }
  DEVICE void signal_added(int step) const {
    if (Order::kActive && threadIdx.x == 0 && step >= 0) order_.pass(work_.first_query(step));
  }

  /// A warp's piece of a step's dQ.
  struct GradQuery {
    Fragment<kPieceColumns> piece[kQueryCount];
    int first_query;
    Span channels;
  };

  DEVICE void add_grad_query(int step, int stage) const {
    GradQuery x = grad_query(step, stage);
    if (x.channels.first < x.channels.end) deliver_part<1>(x, 0);
  }

  DEVICE GradQuery grad_query(int step, int stage) const {
    const KeyTile& keys = shared_.key[resident(stage)];
    const int row = key_warp() % kWarpsDown * 16 * kQueryCount;
    const int column = piece_column();
    constexpr bool kEven = !kSplitHead && kPieceColumns * (kKeyWarps / kWarpsDown) == Config::head_size;
    const int first = key_channels(split_).first + column;
    GradQuery x{{}, work_.first_query(step) + row, {first, kEven ? first + kPieceColumns : key_channels(split_).end}};
    if (x.channels.first >= x.channels.end) return x;

    Fragment<8> row_sums[kQueryCount] = {};
    const auto multiply = [&](const auto&... edit) {
      const auto sum_rows = [&](int m, const auto& operand) {
        if constexpr (Config::sums_rows) KeyTile::Engine::add_row_sums(row_sums[m], operand);
      };
      add_column_products(x.piece, shared_.grad_scores[kLate ? step % 2 : 0], row, keys, column, sum_rows, edit...);
    };
    if constexpr (kCentresFragments) {
      multiply([&](u32& pair, int j) { centres_[j].subtract_from(pair); });
    } else {
      multiply();
    }
#pragma unroll
    for (int m = 0; m < (Config::sums_rows ? kQueryCount : 0); ++m) {
      const float upper = quad_sum(row_sums[m][0]), lower = quad_sum(row_sums[m][2]);
      if (first == 0 && thread_column() == 0) {
        float* sums = work_.row_sums(x.first_query + 16 * m + thread_row(), params_);
        atomicAdd(sums, upper);
        atomicAdd(sums + 8, lower);
      }
    }
    return x;
  }

  /// Sends one of `Parts` of it to global memory.
  template <int Parts>
  DEVICE void deliver_part(GradQuery& x, int part) const {
    constexpr int kBlocks = kPieceColumns / 8;
#pragma unroll
    for (int m = 0; m < kQueryCount; ++m) {
      if constexpr (Config::one_key_tile) {
        if (part == 0 && x.channels.first < x.channels.end)
          work_.store_grad_query(x.piece[m], x.first_query + 16 * m, x.channels, params_);
      } else {
        SumBlock* blocks = work_.query_slab(x.first_query + 16 * m, params_) + x.channels.first / 8;
#pragma unroll
        for (int j = 0; j < kBlocks; ++j) {
          if ((m * kBlocks + j) * Parts / (kQueryCount * kBlocks) == part && x.channels.first + 8 * j < x.channels.end)
            blocks[j].add(x.piece[m].block(j));
        }
      }
    }
    if (Order::kActive && part == Parts - 1) __threadfence();
  }

  DEVICE void deliver(Sums& sums) {
    if constexpr (Order::kActive) {
      __syncthreads();
      if (threadIdx.x == 0) order_.finish();
    }
#pragma unroll
    for (int m = 0; m < kSumCount; ++m) {
      work_.deliver_grad_key(
          sums.keys[m], first_summed_row() + 16 * m,
          kPaired ? split_channels<Config::head_size, kSumParts>(summed_part()) : key_channels(split_), params_);
      work_.deliver_grad_value(
          sums.values[m], first_summed_row() + 16 * m,
          kPaired ? split_channels<Config::value_size, kSumParts>(summed_part()) : value_channels(split_), params_);
    }
  }

 private:
  DEVICE static int key_warp() { return int(kPaired ? threadIdx.x / 32 % kKeyWarps : threadIdx.x / 32); }
  DEVICE static int first_row(int m = 0) { return (key_warp() * kCount + m) * 16; }
  DEVICE static int first_summed_row() { return int(threadIdx.x / 32 / kSumParts) * 16 * kSumCount; }
  DEVICE static int summed_part() { return int(threadIdx.x / 32 % kSumParts); }
  DEVICE static int piece_column() { return key_warp() / kWarpsDown * kPieceColumns; }
  DEVICE static Span key_channels(int split) { return split_channels<Config::head_size, kHeadSplits>(split); }
  DEVICE static Span value_channels(int split) { return split_channels<Config::value_size, kHeadSplits>(split); }
  /// Keys and values stay in shared memory, unless the head is split.
  DEVICE static int resident(int stage) { return kSplitHead ? stage : 0; }

  template <class Rows>
  DEVICE void load_rows(Rows& tile, const View& view, const Span& channels) const {
    const auto visible = [&](int key) { return !work_.mask(params_).hides_key(key); };
    const Span keys{work_.first_key, params_.scoring.sizes.keys};
    tile.template load<kThreads>(view, {work_.batch, work_.key_head(params_), keys, channels}, visible);
  }

  DEVICE Step step_at(int step, int stage, int m) const {
    Step result{params_, work_, shared_.statistics[stage], step, first_row(m)};
    if constexpr (Config::int8) {
      result.query_scales = shared_.of_scores.query_scales[stage];
      result.key_scales = shared_.of_scores.key_scales;
    }
    return result;
  }

  const BackwardParams& params_;
  Shared& shared_;
  Work work_;
  int split_;
  Order order_;
  PairCentre<Config::element> centres_[kPieceColumns / 8];  // of this thread's columns of K, in dQ's product
};

}  // namespace anyattn::kernels::mma
