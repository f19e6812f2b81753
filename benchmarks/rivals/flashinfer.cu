// A C interface to FlashInfer's PCIe-IPC all-reduce. Its own binding refuses programmatic dependent
// launch, so that is off here too.
#include "flashinfer/comm/pcie_ipc_all_reduce.cuh"

namespace rival = flashinfer::comm::pcie_ipc;

constexpr int kMaxBlocks = 16;

extern "C" int64_t slab_bytes(int64_t world, int64_t capacity) {
  return rival::workspace_size(world, capacity, sizeof(nv_bfloat16), kMaxBlocks);
}

extern "C" int64_t all_reduce(const int64_t* slabs, int64_t world, int64_t rank, int64_t capacity,
                              const nv_bfloat16* x, nv_bfloat16* out, int64_t count,
                              int64_t variant, int64_t blocks, int64_t threads,
                              cudaStream_t stream) {
  const auto layout = rival::compute_workspace_layout(world, capacity, sizeof(*x), kMaxBlocks);
  return rival::all_reduce(x, out, count, rival::make_peer_views(slabs, world, rank, layout), rank,
                           world, kMaxBlocks, capacity, blocks, threads,
                           static_cast<rival::Variant>(variant), false, stream);
}
