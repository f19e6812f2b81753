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
  u32 row_packs;  // zero without a norm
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
  Exchange<Policy, Pattern::kAllToAll, Payload::kNumbers, Stage::kFirst> scatter(call, cells);
  Exchange<Policy, Pattern::kAllGather, Payload::kNumbers, Stage::kSecond> gather(call, cells);

  if constexpr (Policy::kSmall) {  // a pack for each thread; ranks reduce the warps round-robin
    const u32 index = threadIdx.x, reducer = index / 32 % WORLD;
    const u32 cell = index / (32 * WORLD) * 32 + index % 32;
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

INLINE void prefetch(const Pack* packs, u32 count) {
  constexpr u32 kPerSector = 32 / sizeof(Pack);
  for (u32 n = threadIdx.x * kPerSector; n < count; n += blockDim.x * kPerSector) {
    asm volatile("prefetch.global.L1 [%0];" :: "l"(packs + n));
  }
}

// `total` may be `input`. With a norm, it gets the sum plus the residual. Without `normed`, the
// norm itself is left to another launch.
template <class Dtype, Protocol kProtocol, int kShots>
INLINE void all_reduce(const Comm& comm, const Shape& shape, const Pack* input, Pack* total,
                       const Pack* residual, const Pack* weight, Pack* normed) {
  const u32 start = blockIdx.x * shape.span, count = min(shape.span, shape.packs - start);
  Call call(comm);
  if (UNLIKELY(shape.row_packs)) {
    prefetch(residual + start, count);
    prefetch(weight, shape.row_packs);
  }
  const auto emit = [&](u32 index, Pack pack) {
    if (UNLIKELY(shape.row_packs)) pack = sum<Dtype, 2>({pack, load(residual + start + index)});
    total[start + index] = pack;
  };
  with_policy<kProtocol>(shape.span, [&](auto policy) {
    if constexpr (kShots == 1) {
      one_shot<Dtype, decltype(policy)>(call, input + start, count, shape.cells, emit);
    } else {
      two_shot<Dtype, decltype(policy)>(call, input + start, count, shape.cells, emit);
    }
  });
  call.end(count, [&](u32 index) { total[start + index] = splat(kNan); });
  if (normed) {
    normalize<Dtype>(total + start, weight, normed + start, count, shape.row_packs, shape.eps);
  }
}

template <class Dtype>
INLINE void norm_alone(const Shape& shape, const Pack* total, const Pack* weight, Pack* normed) {
  const u32 row_packs = shape.row_packs, start = blockIdx.x * row_packs;
  wait_for_previous_kernel();
  normalize<Dtype>(total + start, weight, normed + start, row_packs, row_packs, shape.eps);
}

#define ALL_REDUCE(name, ...)                                                         \
  COLLECTIVE(all_reduce_##name, const Pack* input, Pack* total, const Pack* residual, \
             const Pack* weight, Pack* normed) {                                      \
    all_reduce<__VA_ARGS__>(comm, shape, input, total, residual, weight, normed);     \
  }

#define KERNELS(dtype, Dtype)                                                                    \
  ALL_REDUCE(push_##dtype, Dtype, Protocol::kPush, 1)                                            \
  ALL_REDUCE(pull_##dtype, Dtype, Protocol::kPull, 1)                                            \
  ALL_REDUCE(two_shot_push_##dtype, Dtype, Protocol::kPush, 2)                                   \
  ALL_REDUCE(two_shot_pull_##dtype, Dtype, Protocol::kPull, 2)                                   \
  KERNEL(norm_##dtype)(const Shape shape, const Pack* total, const Pack* weight, Pack* normed) { \
    norm_alone<Dtype>(shape, total, weight, normed);                                             \
  }

KERNELS(float16, Float16)
KERNELS(bfloat16, BFloat16)
KERNELS(float32, Float32)
