// The RMS norm of rows. Every kernel adds a row's squares in one order, with the same instructions,
// so all ranks and all schedules get the same bits: within a thread, across a warp, warp by warp.
#pragma once
#include "call.cuh"

__shared__ float squares_of_warp[MAX_THREADS / 32];

template <class Dtype>
INLINE float add_squares(float squares, const Pack& pack) {
  UNROLLED for (u32 word : pack.words) {
    const float2 pair = Dtype::widen(word);
    squares = fmaf(pair.y, pair.y, fmaf(pair.x, pair.x, squares));
  }
  return squares;
}

// The whole block calls this, then a barrier, and then `row_scale`.
INLINE void share_squares(float squares) {
  UNROLLED for (int gap = 16; gap; gap /= 2) squares += __shfl_xor_sync(~0u, squares, gap);
  if (threadIdx.x % 32 == 0) squares_of_warp[threadIdx.x / 32] = squares;
}

// For a row whose squares the `warps` warps from `first` on have shared.
template <class Dtype>
INLINE float row_scale(u32 first, u32 warps, u32 row_packs, float eps) {
  const u32 lane = threadIdx.x % 32;
  float squares = lane < warps ? squares_of_warp[first + lane] : 0.0f;
  UNROLLED for (int gap = 16; gap; gap /= 2) squares += __shfl_xor_sync(~0u, squares, gap);
  return rsqrtf(fmaf(squares, __fdividef(1.0f, row_packs * 4 * Dtype::kPerWord), eps));
}

template <class Dtype>
INLINE Pack scaled(Pack value, float scale, const Pack& weight) {
  UNROLLED for (int n = 0; n < 4; ++n) {
    const float2 x = Dtype::widen(value.words[n]), w = Dtype::widen(weight.words[n]);
    value.words[n] = Dtype::narrow({x.x * scale * w.x, x.y * scale * w.y});
  }
  return value;
}

// Adds `residual` to the block's row of `total`, and writes the norm of that.
template <class Dtype>
INLINE void add_and_normalize(Pack* total, const Pack* residual, const Pack* weight, Pack* normed,
                              u32 row_packs, float eps) {
  const u32 start = blockIdx.x * row_packs;
  const auto add = [&](u32 column) {
    const u32 at = start + column;
    return total[at] = sum<Dtype, 2>({load(total + at), load(residual + at)});
  };
  wait_for_previous_kernel();

  // Most rows have one pack for each thread, which then stays in its registers.
  const bool has_pack = threadIdx.x < row_packs;
  Pack first = {}, first_weight = {};
  load_if(has_pack, weight + threadIdx.x, first_weight);
  if (has_pack) first = add(threadIdx.x);
  float squares = add_squares<Dtype>(0.0f, first);
#pragma unroll 1
  for (u32 column = threadIdx.x + blockDim.x; column < row_packs; column += blockDim.x) {
    squares = add_squares<Dtype>(squares, add(column));
  }
  Call::let_next_kernel_start();
  share_squares(squares);
  __syncthreads();

  const float scale = row_scale<Dtype>(0, blockDim.x / 32, row_packs, eps);
  if (has_pack) normed[start + threadIdx.x] = scaled<Dtype>(first, scale, first_weight);
#pragma unroll 1
  for (u32 column = threadIdx.x + blockDim.x; column < row_packs; column += blockDim.x) {
    normed[start + column] = scaled<Dtype>(total[start + column], scale, load(weight + column));
  }
}
