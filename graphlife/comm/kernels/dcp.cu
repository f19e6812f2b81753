// Decode context parallelism: the gather of query heads, and the merge of attention outputs.
// Cells number the packs of one rank's share, [tokens, heads, row], and each block takes a span.
#include "exchange.cuh"
#include "guard.cuh"
#include "probe.cuh"

// Divides by a run-time constant with one multiplication.
struct FastDivisor {
  u64 inverse;  // 2^63 / value, rounded up
  u32 value;
  INLINE u32 div(u32 number) const { return __umul64hi(inverse, 2 * number); }
};

struct Index {
  u32 token, head, column;
};

// Counted in packs for rows, and in elements for LSEs.
struct Strides {
  u64 token, head;
  INLINE u64 of(const Index& index, u32 first_head = 0) const {
    return index.token * token + (first_head + index.head) * head;
  }
};

struct Shape {
  FastDivisor row_packs, heads;  // heads of one rank
  Strides input, output, lse;
  u32 packs;
  u32 cells;
  float log2_of_base;

  INLINE u32 count() const { return min(cells, packs - blockIdx.x * cells); }

  INLINE Index index(u32 cell) const {
    const u32 pack = blockIdx.x * cells + cell, row = row_packs.div(pack), token = heads.div(row);
    return {token, row - token * heads.value, pack - row * row_packs.value};
  }
};

struct Queries {
  const Shape& shape;
  const Pack* rows;
  INLINE const Pack* pack(u32, u32 cell) const {
    const Index index = shape.index(cell);
    return rows + shape.input.of(index) + index.column;
  }
};

template <class Policy>
INLINE void all_gather_heads(Call& call, const Shape& shape, const Pack* input, Pack* output) {
  const auto emit = [&](u32 cell, auto pack_of) {
    const Index index = shape.index(cell);
    UNROLLED for (int rank = 0; rank < WORLD; ++rank) {
      output[shape.output.of(index, rank * shape.heads.value) + index.column] = pack_of(rank);
    }
  };
  Exchange<Policy, Pattern::kAllGather, Payload::kBits> exchange(call, shape.cells);
  exchange.run(shape.count(), Queries{shape, input}, [&](u32 cell, const RankValues& parts) {
    emit(cell, [&](int rank) { return parts.packs[rank]; });
  });
  call.end(shape.count(), [&](u32 cell) { emit(cell, [](int) { return splat(kNan); }); });
}

// A row's LSE travels as an aux word, once for each warp that has a part of the row.
struct Partials {
  const Shape& shape;
  const Pack* rows;
  const u32* lse;
  INLINE const Pack* pack(u32 rank, u32 cell) const {
    const Index index = shape.index(cell);
    return rows + shape.input.of(index, rank * shape.heads.value) + index.column;
  }
  INLINE u32 lanes_after_aux(u32 cell) const { return min(cell % 32, shape.index(cell).column); }
  INLINE bool has_aux(u32 cell) const { return lanes_after_aux(cell) == 0; }
  INLINE const u32* aux(u32 rank, u32 cell) const {
    return lse + shape.lse.of(shape.index(cell), rank * shape.heads.value);
  }
};

// Sums the shards' outputs, weighted by their share of the softmax. Returns the LSE of them all.
template <class Dtype>
INLINE float merge(const Pack (&packs)[WORLD], const float (&lse)[WORLD], float log2_of_base,
                   Pack& merged) {
  float peak = __int_as_float(0xFF800000), total = 0.0f;  // minus infinity
  UNROLLED for (float shard : lse) peak = isfinite(shard) ? max(peak, shard) : peak;
  float2 sums[4] = {};
  UNROLLED for (int rank = 0; rank < WORLD; ++rank) {
    if (!isfinite(lse[rank])) continue;  // an empty shard's output may be NaN
    const float weight = exp2f((lse[rank] - peak) * log2_of_base);
    total += weight;
    UNROLLED for (int n = 0; n < 4; ++n) {
      const float2 part = Dtype::widen(packs[rank].words[n]);
      sums[n] = {sums[n].x + weight * part.x, sums[n].y + weight * part.y};
    }
  }
  total = max(total, 1.0f);  // the peak's own weight; less only if all shards are empty
  const float scale = __fdividef(1.0f, total);
  UNROLLED for (int n = 0; n < 4; ++n) {
    merged.words[n] = Dtype::narrow({sums[n].x * scale, sums[n].y * scale});
  }
  return peak + __fdividef(__log2f(total), log2_of_base);
}

template <class Dtype, class Policy>
INLINE void lse_reduce(Call& call, const Shape& shape, const Pack* input, const u32* lse,
                       Pack* output, float* merged_lse) {
  const Partials partials{shape, input, lse};
  const u32 count = shape.count();
  const auto emit = [&](u32 cell, const Pack& merged, float whole) {
    const Index index = shape.index(cell);
    output[shape.output.of(index) + index.column] = merged;
    if (merged_lse && index.column == 0) {
      merged_lse[index.token * shape.heads.value + index.head] = whole;
    }
  };
  Exchange<Policy, Pattern::kAllToAll, Payload::kNumbersWithAux> exchange(call, shape.cells);
  exchange.run(count, partials, [&](u32 cell, const RankValues& parts) {
    const u32 lane = cell % 32, lanes = ~0u >> (32 - min(32u, count - (cell - lane)));
    const u32 aux_lane = lane - partials.lanes_after_aux(cell);
    float shards[WORLD];
    UNROLLED for (int rank = 0; rank < WORLD; ++rank) {
      shards[rank] = __uint_as_float(__shfl_sync(lanes, parts.aux[rank], aux_lane));
    }
    Pack merged;
    const float whole = merge<Dtype>(parts.packs, shards, shape.log2_of_base, merged);
    emit(cell, merged, whole);
  });
  call.end(count, [&](u32 cell) { emit(cell, splat(kNan), __uint_as_float(kNan)); });
}

#define LSE_REDUCE(name, ...)                                                                     \
  COLLECTIVE(lse_reduce_##name, const Pack* input, const u32* lse, Pack* output, float* merged) { \
    Call call(comm, description);                                                                 \
    lse_reduce<__VA_ARGS__>(call, shape, input, lse, output, merged);                             \
  }

#define KERNELS(schedule, Policy)                                            \
  COLLECTIVE(all_gather_heads_##schedule, const Pack* input, Pack* output) { \
    Call call(comm, description);                                            \
    all_gather_heads<Policy>(call, shape, input, output);                    \
  }                                                                          \
  LSE_REDUCE(schedule##_float16, Float16, Policy)                            \
  LSE_REDUCE(schedule##_bfloat16, BFloat16, Policy)

KERNELS(small_push, SmallPush)
KERNELS(push, Push)
KERNELS(pull, Pull)
