// All-reduce, with an optional residual and RMS norm. Each block sums a span of the tensor with the
// same block of its peers, and needs no other.
#include "exchange.cuh"
#include "norm.cuh"
#include "probe.cuh"

struct Shape {
  u32 packs;
  u32 span;       // packs for each block; whole rows if there is a norm
  u32 cells;      // of a block's slot
  u32 row_packs;  // zero without a norm
  float eps;
};

// A block's span as equal chunks, one for each rank. What lies beyond its end is never used.
struct Chunks {
  const Pack* span;
  u32 count;
  u32 cells;
  INLINE const Pack* pack(u32 rank, u32 cell) const {
    return span + min(rank * cells + cell, count - 1);
  }
};

struct Whole {
  const Pack* span;
  INLINE const Pack* pack(u32, u32 cell) const { return span + cell; }
};

// Every rank gets every part, and sums all of it.
template <class Dtype, class Gait, class Emit>
INLINE void one_shot(Call& call, const Pack* span, u32 count, u32 cells, Emit emit) {
  Leg<Gait, Fan::kSameToAll, Cargo::kNumbers> leg(call, cells);
  leg.exchange(count, Whole{span}, [&](u32 cell, const Parcel& parts) {
    emit(cell, sum<Dtype>(parts.packs));
  });
}

// Every rank sums a share, and sends the result to all. The bits are those of a one-shot.
template <class Dtype, class Gait, class Emit>
INLINE void two_shot(Call& call, const Pack* span, u32 count, u32 cells, Emit emit) {
  Leg<Gait, Fan::kOwnToEach, Cargo::kNumbers, Stage::kFirst> scatter(call, cells);
  Leg<Gait, Fan::kSameToAll, Cargo::kNumbers, Stage::kSecond> gather(call, cells);

  if constexpr (Gait::kSmall) {  // a pack for each thread, and the warps are dealt out to the ranks
    const u32 index = threadIdx.x, summer = index / 32 % WORLD;
    const u32 cell = index / (32 * WORLD) * 32 + index % 32;
    Pack pack = load(span + min(index, count - 1));
    call.read_state();
    if (index < count && summer != RANK) scatter.give(summer, cell, pack);
    call.step_epoch();
    if (index >= count) return;
    if (summer == RANK) {
      scatter.take_all(cell, pack, [&](u32, const Parcel& parts) {
        gather.share(cell, pack = sum<Dtype>(parts.packs));
      });
    } else {
      pack = gather.take(summer, cell);
      call.let_next_kernel_start();
    }
    emit(index, pack);
  } else {  // a chunk for each rank, and a thread has a pack of every chunk
    const auto emit_chunk = [&](u32 rank, u32 cell, const Pack& total) {
      if (rank * cells + cell < count) emit(rank * cells + cell, total);
    };
    scatter.exchange(cells, Chunks{span, count, cells}, [&](u32 cell, const Parcel& parts) {
      const Pack total = sum<Dtype>(parts.packs);
      gather.share(cell, total);
      emit_chunk(RANK, cell, total);
    });
    gather.receive(cells, [&](u32 cell, const Parcel& totals) {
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
template <class Dtype, Way kWay, int kShots>
INLINE void all_reduce(const Link& link, const Shape& shape, const Pack* input, Pack* total,
                       const Pack* residual, const Pack* weight, Pack* normed) {
  const u32 start = blockIdx.x * shape.span, count = min(shape.span, shape.packs - start);
  Call call(link);
  if (RARELY(shape.row_packs)) {
    prefetch(residual + start, count);
    prefetch(weight, shape.row_packs);
  }
  const auto emit = [&](u32 index, Pack pack) {
    if (RARELY(shape.row_packs)) pack = sum<Dtype, 2>({pack, load(residual + start + index)});
    total[start + index] = call.or_poison(pack);
  };
  with_gait<kWay>(link, shape.span, [&](auto gait) {
    if constexpr (kShots == 1) {
      one_shot<Dtype, decltype(gait)>(call, input + start, count, shape.cells, emit);
    } else {
      two_shot<Dtype, decltype(gait)>(call, input + start, count, shape.cells, emit);
    }
  });
  if (normed) {
    normalize<Dtype>(total + start, weight, normed + start, count, shape.row_packs, shape.eps);
  }
}

template <class Dtype>
INLINE void norm_alone(const Shape& shape, const Pack* total, const Pack* weight, Pack* normed) {
  const u32 start = blockIdx.x * shape.row_packs;
  await_last_kernel();
  normalize<Dtype>(total + start, weight, normed + start, shape.row_packs, shape.row_packs,
                   shape.eps);
}

// Tensors are parameters of their own, which lets the audit prove that they are pointers.
#define KERNEL(name) extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) graphlife_##name

#define ALL_REDUCE(name, ...)                                                                    \
  KERNEL(all_reduce_##name)(const __grid_constant__ Link link,                                   \
                            const __grid_constant__ Shape shape, const Pack* input, Pack* total, \
                            const Pack* residual, const Pack* weight, Pack* normed) {            \
    all_reduce<__VA_ARGS__>(link, shape, input, total, residual, weight, normed);                \
  }

#define KERNELS(dtype, Dtype)                                                                    \
  ALL_REDUCE(push_##dtype, Dtype, Way::kPush, 1)                                                 \
  ALL_REDUCE(pull_##dtype, Dtype, Way::kPull, 1)                                                 \
  ALL_REDUCE(two_shot_push_##dtype, Dtype, Way::kPush, 2)                                        \
  ALL_REDUCE(two_shot_pull_##dtype, Dtype, Way::kPull, 2)                                        \
  KERNEL(norm_##dtype)(const Shape shape, const Pack* total, const Pack* weight, Pack* normed) { \
    norm_alone<Dtype>(shape, total, weight, normed);                                             \
  }

KERNELS(float16, Float16)
KERNELS(bfloat16, BFloat16)
KERNELS(float32, Float32)
