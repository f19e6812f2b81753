// All-reduce, with an optional residual and RMS norm. Each block sums a span of the tensor with the
// same block of its peers, and needs no other.
#include "exchange.cuh"
#include "guard.cuh"
#include "norm.cuh"
#include "probe.cuh"

struct Shape {
  u32 packs;
  u32 span;       // packs for each block; whole rows if there is a norm
  u32 cells;      // of a block's slot
  u32 row_packs;  // these two are for a norm
  float eps;
};

// A block's span as equal chunks, one for each rank. Cells past its end are clamped, and not used.
struct Chunks {
  const Pack* span;
  u32 count;
  u32 cells;
  INLINE const Pack* pack(u32 rank, u32 cell) const {
    return span + min(rank * cells + cell, count - 1);
  }
};

struct WholeSpan {
  const Pack* span;
  INLINE const Pack* pack(u32, u32 cell) const { return span + cell; }
};

// Every rank receives all of every peer's span, and sums it.
template <class Dtype, class Policy, class Emit>
INLINE void one_shot(Call& call, const Pack* span, u32 count, u32 cells, Emit emit) {
  Exchange<Policy, Pattern::kAllGather, Payload::kNumbers> exchange(call, cells);
  exchange.run(count, WholeSpan{span}, [&](u32 cell, const RankValues& parts) {
    emit(cell, sum<Dtype>(parts.packs));
  });
}

// A reduce-scatter, then an all-gather. The result has the same bits as that of a one-shot.
template <class Dtype, class Policy, class Emit>
INLINE void two_shot(Call& call, const Pack* span, u32 count, u32 cells, Emit emit) {
  using Scatter = Exchange<Policy, Pattern::kAllToAll, Payload::kNumbers, Stage::kFirst>;
  using Gather = Exchange<Policy, Pattern::kAllGather, Payload::kNumbers, Stage::kSecond>;

  if constexpr (Policy::kSmall) {  // a pack for each thread; ranks reduce the warps round-robin
    const u32 index = threadIdx.x, reducer = index / 32 % WORLD;
    const u32 cell = index / (32 * WORLD) * 32 + index % 32;
    Scatter scatter(call, cells, cell);
    Gather gather(call, cells, cell);
    Pack pack = load(span + min(index, count - 1));
    call.begin();
    scatter.send_to(index < count && reducer != RANK, reducer, cell, pack);
    if (index >= count) return;
    if (reducer == RANK) {
      scatter.receive_from_all(cell, pack, [&](u32, const RankValues& parts) {
        gather.broadcast(cell, pack = sum<Dtype>(parts.packs));
      });
    } else {
      pack = gather.receive_from(reducer, cell);
      call.let_next_kernel_start();
    }
    emit(index, pack);
  } else {  // a chunk for each rank, and a thread has a pack of every chunk
    Scatter scatter(call, cells);
    Gather gather(call, cells);
    const auto emit_chunk = [&](u32 rank, u32 cell, const Pack& total) {
      if (rank * cells + cell < count) emit(rank * cells + cell, total);
    };
    scatter.run(cells, Chunks{span, count, cells}, [&](u32 cell, const RankValues& parts) {
      const Pack total = sum<Dtype>(parts.packs);
      gather.broadcast(cell, total);
      emit_chunk(RANK, cell, total);
    });
    gather.receive(cells, [&](u32 cell, const RankValues& totals) {
      UNROLLED for (int rank = 0; rank < WORLD; ++rank) {
        if (rank != RANK) emit_chunk(rank, cell, totals.packs[rank]);
      }
    });
  }
}

template <class Dtype, class Policy, int kShots, class Emit>
INLINE void sum_span(Call& call, const Pack* span, u32 count, u32 cells, Emit emit) {
  if constexpr (kShots == 1) {
    one_shot<Dtype, Policy>(call, span, count, cells, emit);
  } else {
    two_shot<Dtype, Policy>(call, span, count, cells, emit);
  }
}

// `total` may be `input`.
template <class Dtype, class Policy, int kShots>
INLINE void all_reduce(Call& call, const Shape& shape, const Pack* input, Pack* total) {
  const u32 start = blockIdx.x * shape.span, count = min(shape.span, shape.packs - start);
  const auto emit = [&](u32 index, const Pack& pack) { total[start + index] = pack; };
  sum_span<Dtype, Policy, kShots>(call, input + start, count, shape.cells, emit);
  call.end(count, [&](u32 index) { emit(index, splat(kNan)); });
}

// A thread keeps its one pack in registers from the sum to the norm. No warp has parts of two rows.
template <class Dtype, int kShots>
INLINE void all_reduce_and_norm(Call& call, const Shape& shape, const Pack* input, Pack* total,
                                const Pack* residual, const Pack* weight, Pack* normed) {
  const u32 start = blockIdx.x * shape.span, count = min(shape.span, shape.packs - start);
  const u32 own = start + threadIdx.x, row = threadIdx.x / shape.row_packs;
  const u32 row_warps = (shape.row_packs + 31) / 32;
  const bool has_pack = threadIdx.x < count;
  Pack value = {}, own_weight = {};
  load_if(has_pack, residual + own, value);
  load_if(has_pack, weight + (threadIdx.x - row * shape.row_packs), own_weight);
  sum_span<Dtype, SmallPush, kShots>(call, input + start, count, shape.cells, [&](u32, Pack pack) {
    total[own] = value = sum<Dtype, 2>({pack, value});
  });
  share_squares(add_squares<Dtype>(0.0f, value));
  const auto spoil = [&](u32 index) { total[start + index] = normed[start + index] = splat(kNan); };
  if (!call.end(count, spoil)) return;
  const u32 first_warp = threadIdx.x / 32 / row_warps * row_warps;
  const float scale = row_scale<Dtype>(first_warp, row_warps, shape.row_packs, shape.eps);
  if (has_pack) normed[own] = scaled<Dtype>(value, scale, own_weight);
}

#define ALL_REDUCE(name, ...)                                     \
  COLLECTIVE(all_reduce_##name, const Pack* input, Pack* total) { \
    Call call(comm, description);                                 \
    all_reduce<__VA_ARGS__>(call, shape, input, total);           \
  }

#define ALL_REDUCE_AND_NORM(name, ...)                                                         \
  COLLECTIVE(all_reduce_norm_##name, const Pack* input, Pack* total, const Pack* residual,     \
             const Pack* weight, Pack* normed) {                                               \
    Call call(comm, description);                                                              \
    all_reduce_and_norm<__VA_ARGS__>(call, shape, input, total, residual, weight, normed);     \
  }

#define KERNELS(dtype, Dtype)                                                                  \
  ALL_REDUCE(small_push_##dtype, Dtype, SmallPush, 1)                                          \
  ALL_REDUCE(push_##dtype, Dtype, Push, 1)                                                     \
  ALL_REDUCE(pull_##dtype, Dtype, Pull, 1)                                                     \
  ALL_REDUCE(small_two_shot_push_##dtype, Dtype, SmallPush, 2)                                 \
  ALL_REDUCE(two_shot_push_##dtype, Dtype, Push, 2)                                            \
  ALL_REDUCE(two_shot_pull_##dtype, Dtype, Pull, 2)                                            \
  ALL_REDUCE_AND_NORM(small_push_##dtype, Dtype, 1)                                            \
  ALL_REDUCE_AND_NORM(small_two_shot_push_##dtype, Dtype, 2)                                   \
  KERNEL(norm_##dtype)(const Shape shape, Pack* total, const Pack* residual, const Pack* weight, \
                       Pack* normed) {                                                         \
    add_and_normalize<Dtype>(total, residual, weight, normed, shape.row_packs, shape.eps);     \
  }

KERNELS(float16, Float16)
KERNELS(bfloat16, BFloat16)
KERNELS(float32, Float32)
