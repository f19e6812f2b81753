// Decode context parallelism: the gather of query heads, and the merge of attention outputs.
// Cells number the packs of one rank's share, [tokens, heads, row], and each block takes a span.
#include "exchange.cuh"
#include "probe.cuh"

struct Divisor {
  u64 inverse;  // 2^63 / value, rounded up
  u32 value;
  INLINE u32 into(u32 number) const { return __umul64hi(inverse, 2 * number); }
};

struct Place {
  u32 token, head, column;
};

// In packs for rows, and in numbers for LSEs.
struct Strides {
  u64 token, head;
  INLINE u64 of(const Place& place, u32 first_head = 0) const {
    return place.token * token + (first_head + place.head) * head;
  }
};

struct Shape {
  Divisor row_packs, heads;  // heads of one rank
  Strides input, output, lse;
  u32 packs;
  u32 cells;
  float log2_of_base;

  INLINE u32 count() const { return min(cells, packs - blockIdx.x * cells); }

  INLINE Place place(u32 cell) const {
    const u32 pack = blockIdx.x * cells + cell, row = row_packs.into(pack), token = heads.into(row);
    return {token, row - token * heads.value, pack - row * row_packs.value};
  }
};

struct Queries {
  const Shape& shape;
  const Pack* rows;
  INLINE const Pack* pack(u32, u32 cell) const {
    const Place place = shape.place(cell);
    return rows + shape.input.of(place) + place.column;
  }
};

template <class Gait>
INLINE void all_gather_heads(Call call, const Shape& shape, const Pack* input, Pack* output) {
  Leg<Gait, Fan::kSameToAll, Cargo::kBits> leg(call, shape.cells);
  leg.exchange(shape.count(), Queries{shape, input}, [&](u32 cell, const Parcel& parts) {
    const Place place = shape.place(cell);
    UNROLLED for (int rank = 0; rank < WORLD; ++rank) {
      const u64 row = shape.output.of(place, rank * shape.heads.value);
      output[row + place.column] = call.or_poison(parts.packs[rank]);
    }
  });
}

// A row's LSE travels as a note, once for each warp that has a part of the row.
struct Partials {
  const Shape& shape;
  const Pack* rows;
  const u32* lse;
  INLINE const Pack* pack(u32 rank, u32 cell) const {
    const Place place = shape.place(cell);
    return rows + shape.input.of(place, rank * shape.heads.value) + place.column;
  }
  INLINE u32 lanes_after_note(u32 cell) const { return min(cell % 32, shape.place(cell).column); }
  INLINE bool has_note(u32 cell) const { return lanes_after_note(cell) == 0; }
  INLINE const u32* note(u32 rank, u32 cell) const {
    return lse + shape.lse.of(shape.place(cell), rank * shape.heads.value);
  }
};

// The shards' outputs, weighted by their share of the softmax. Returns the LSE of them all.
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

template <class Dtype, class Gait>
INLINE void lse_reduce(Call call, const Shape& shape, const Pack* input, const u32* lse,
                       Pack* output, float* merged_lse) {
  Leg<Gait, Fan::kOwnToEach, Cargo::kNotedNumbers> leg(call, shape.cells);
  const Partials partials{shape, input, lse};
  const u32 count = shape.count();
  leg.exchange(count, partials, [&](u32 cell, const Parcel& parts) {
    const u32 lane = cell % 32, lanes = ~0u >> (32 - min(32u, count - (cell - lane)));
    const u32 noted_lane = lane - partials.lanes_after_note(cell);
    float shards[WORLD];
    UNROLLED for (int rank = 0; rank < WORLD; ++rank) {
      shards[rank] = __uint_as_float(__shfl_sync(lanes, parts.notes[rank], noted_lane));
    }
    const bool is_known = __all_sync(lanes, call.is_healthy);

    Pack merged;
    const float whole = merge<Dtype>(parts.packs, shards, shape.log2_of_base, merged);
    const Place place = shape.place(cell);
    output[shape.output.of(place) + place.column] = is_known ? merged : repeated(kNan);
    if (merged_lse && place.column == 0) {
      merged_lse[place.token * shape.heads.value + place.head] =
          is_known ? whole : __uint_as_float(kNan);
    }
  });
}

#define KERNEL(name, ...)                                                        \
  extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) graphlife_##name( \
      const __grid_constant__ Link link, const __grid_constant__ Shape shape, __VA_ARGS__)

#define LSE_REDUCE(name, Dtype, kWay)                                                         \
  KERNEL(lse_reduce_##name, const Pack* input, const u32* lse, Pack* output, float* merged) { \
    with_gait<kWay>(link, shape.cells, [&](auto gait) {                                       \
      lse_reduce<Dtype, decltype(gait)>(Call(link), shape, input, lse, output, merged);       \
    });                                                                                       \
  }

#define KERNELS(schedule, kWay)                                           \
  KERNEL(all_gather_heads_##schedule, const Pack* input, Pack* output) {  \
    with_gait<kWay>(link, shape.cells, [&](auto gait) {                   \
      all_gather_heads<decltype(gait)>(Call(link), shape, input, output); \
    });                                                                   \
  }                                                                       \
  LSE_REDUCE(schedule##_float16, Float16, kWay)                           \
  LSE_REDUCE(schedule##_bfloat16, BFloat16, kWay)

KERNELS(push, Way::kPush)
KERNELS(pull, Way::kPull)
