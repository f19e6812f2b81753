// The RMS norm of whole rows, by one block.
#pragma once
#include "call.cuh"

// The block's warps form equal groups, which take a row each. Every sum has a fixed order and fixed
// instructions, so that ranks get the same bits.
template <class Dtype>
INLINE void normalize(const Pack* rows, const Pack* weight, Pack* normed, u32 count,
                      u32 row_packs, float eps) {
  __shared__ float squares_of_warp[MAX_THREADS / 32];
  const u32 row_count = count / row_packs, warps = blockDim.x / 32, warp = threadIdx.x / 32;
  const u32 group_warps = max(1u, warps / row_count), groups = warps / group_warps;
  const u32 group = warp / group_warps, step = group_warps * 32, first = threadIdx.x - group * step;

  for (u32 done = 0; done < row_count; done += groups) {
    const bool has_row = group < groups && done + group < row_count;
    const u32 start = (done + group) * row_packs, end = has_row ? row_packs : 0;
    const auto value = [&](u32 column) { return load(rows + start + column); };

    __syncthreads();
    Call::let_next_kernel_start();
    float squares = 0.0f;
    strided_loop<2>(first, end, step, value, [&](u32, const Pack& pack) {
      UNROLLED for (u32 word : pack.words) {
        const float2 pair = Dtype::widen(word);
        squares = fmaf(pair.y, pair.y, fmaf(pair.x, pair.x, squares));
      }
    });
    UNROLLED for (int gap = 16; gap; gap /= 2) squares += __shfl_xor_sync(~0u, squares, gap);
    if (threadIdx.x % 32 == 0) squares_of_warp[warp] = squares;
    __syncthreads();
    squares = 0.0f;
    for (u32 n = 0; has_row && n < group_warps; ++n) {
      squares += squares_of_warp[group * group_warps + n];
    }
    const float scale = rsqrtf(squares / (row_packs * 4 * Dtype::kPerWord) + eps);

    struct Operands {
      Pack value, weight;
    };
    const auto operands = [&](u32 n) { return Operands{value(n), load(weight + n)}; };
    strided_loop<2>(first, end, step, operands, [&](u32 column, Operands both) {
      UNROLLED for (int n = 0; n < 4; ++n) {
        const float2 x = Dtype::widen(both.value.words[n]), w = Dtype::widen(both.weight.words[n]);
        both.value.words[n] = Dtype::narrow({x.x * scale * w.x, x.y * scale * w.y});
      }
      normed[start + column] = both.value;
    });
  }
}
