// A C interface to FlashInfer's fused all-reduce and norm, with the options that vLLM gives it.
#include "flashinfer/comm/trtllm_allreduce_fusion.cuh"

#include <vector>

namespace rival = flashinfer::trtllm_allreduce_fusion;

// A slab has a table of pointers, the kernel's counters, and three buffers that take turns.
constexpr int64_t kCounters = 256, kBuffers = 512;
constexpr uint32_t kNothingYet = 0x80000000;

template <int kWorld>
constexpr auto kLaunch = rival::allreduce_fusion_kernel_launcher<
    rival::AllReduceFusionPattern::kARResidualRMSNorm, nv_bfloat16, kWorld, true>;

static int64_t buffer_bytes(int64_t world, int64_t capacity) {
  return world * capacity * sizeof(nv_bfloat16);
}

extern "C" int64_t slab_bytes(int64_t world, int64_t capacity) {
  return kBuffers + 3 * buffer_bytes(world, capacity);
}

extern "C" int64_t prepare(const int64_t* slabs, int64_t world, int64_t rank, int64_t capacity) {
  std::vector<uint32_t> words(slab_bytes(world, capacity) / 4, kNothingYet);
  std::fill_n(words.begin(), kBuffers / 4, 0);
  auto* table = reinterpret_cast<int64_t*>(words.data());
  for (int peer = 0; peer < world; ++peer) table[2 * world + peer] = slabs[peer] + kBuffers;
  table[3 * world] = slabs[rank] + kCounters;
  words[kCounters / 4 + 3] = buffer_bytes(world, capacity);
  auto* slab = reinterpret_cast<void*>(slabs[rank]);
  return cudaMemcpy(slab, words.data(), 4 * words.size(), cudaMemcpyHostToDevice);
}

extern "C" int64_t all_reduce_norm(const int64_t* slabs, int64_t world, int64_t rank, int64_t,
                                   void* x, void* residual, void* weight, void* total,
                                   void* normed, int64_t rows, int64_t hidden,
                                   cudaStream_t stream) {
  rival::AllReduceFusionParams<nv_bfloat16> call = {};
  call.workspace = reinterpret_cast<void**>(slabs[rank]);
  call.nranks = world, call.rank = rank, call.stream = stream;
  call.size = rows * hidden, call.hidden_dim = hidden;
  call.allreduce_in = x, call.residual_in = residual, call.rms_gamma = weight;
  call.residual_out = total, call.norm_out = normed;
  call.rms_eps = 1e-6f, call.use_oneshot = true;
  return (world == 2 ? kLaunch<2> : world == 4 ? kLaunch<4> : kLaunch<8>)(call, true);
}
