// A C interface to b12x's DCP kernels and their launcher. A slab is its signals, then two slots.
#include "source.cuh"

namespace rival = pcie_dcp_a2a;

constexpr int64_t kLseCapacity = 1 << 14;
constexpr int64_t kSignalBytes = (sizeof(rival::Signal) + 255) / 256 * 256;

static int64_t slot_bytes(int64_t capacity) { return 2 * capacity + 4 * kLseCapacity; }

static rival::PCIeDCPA2A launcher(char* const* slabs, int world, int rank, int64_t capacity) {
  std::vector<rival::Signal*> signals;
  std::vector<std::array<void*, 2>> slots;
  for (int peer = 0; peer < world; ++peer) {
    signals.push_back(reinterpret_cast<rival::Signal*>(slabs[peer]));
    char* const first = slabs[peer] + kSignalBytes;
    slots.push_back({first, first + slot_bytes(capacity)});
  }
  return {signals.data(), slots, capacity, 2 * capacity, kLseCapacity, rank, world};
}

extern "C" int64_t slab_bytes(int64_t, int64_t capacity) {
  return kSignalBytes + 2 * slot_bytes(capacity);
}

extern "C" int64_t all_gather_heads(char* const* slabs, int64_t world, int64_t rank,
                                    int64_t capacity, const nv_bfloat16* q, nv_bfloat16* gathered,
                                    int64_t tokens, int64_t heads, int64_t dim, int64_t blocks,
                                    int64_t threads, cudaStream_t stream) {
  launcher(slabs, world, rank, capacity)
      .all_gather_heads(stream, q, gathered, tokens, heads, dim, threads, blocks);
  return cudaGetLastError();
}

extern "C" int64_t lse_reduce(char* const* slabs, int64_t world, int64_t rank, int64_t capacity,
                              const nv_bfloat16* out, const float* lse, nv_bfloat16* merged,
                              int64_t tokens, int64_t heads, int64_t dim, int64_t blocks,
                              int64_t threads, cudaStream_t stream) {
  const int64_t row = dim / 8;
  launcher(slabs, world, rank, capacity)
      .run(stream, out, lse, merged, tokens, heads, dim, heads * row, row, heads / world * row, row,
           true, threads, blocks);
  return cudaGetLastError();
}
