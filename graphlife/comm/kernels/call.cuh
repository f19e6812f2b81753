// One call on a channel: which half of its double buffer the call uses, and when it times out.
//
// Calls alternate between two halves, with no closing barrier. Every call needs something from all
// peers, so a rank that starts call k + 2 knows that all have started k + 1, and so finished k.
// The epoch that picks the half is on the device, since a graph would freeze a host value.
//
// Each rank compiles its own: WORLD, RANK and the other constants come from kernels_cuda.py.
#pragma once
#include "pack.cuh"

// Declares an entry point. Tensors are parameters of their own, not fields of the source's `Shape`,
// which lets the audit prove that they are pointers.
#define KERNEL(name) extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) graphlife_##name
#define COLLECTIVE(name, ...) \
  KERNEL(name)(const __grid_constant__ Comm comm, const __grid_constant__ Shape shape, __VA_ARGS__)

constexpr u32 kSentinel = 0xFFFFFFFFu;  // every word of a new region; a flag is raised by a 0
constexpr u32 kPollsPerCheck = 256;

struct Header {
  u32 present[STATE_OFFSET / 4];  // cleared by a peer that will send nothing more
  u32 epochs[MAX_BLOCKS];         // all equal: a copy for each block needs no atomics
  u32 healthy;                    // cleared by the first thread that gives up
  alignas(128) u32 ready[2][2][MAX_BLOCKS][MAX_RANKS];  // by half, stage, block and sender
};
static_assert(sizeof(Header) <= HEADER_BYTES && MAX_BLOCKS <= 32);

// What a kernel knows of its channel. Each rank's region is a header, two receive buffers that
// peers push into, and two send buffers that they pull from.
struct Comm {
  char* regions[MAX_RANKS];
  Header* local;  // holds `epochs` and `healthy`, in device memory on any transport
  u32* status;    // `StatusFlags` in host memory: [0] is our error word, [1] the host's cancel word
  u64 timeout_ns;
  u64 recv_bytes;
  u64 send_bytes;

  INLINE Header* header(u32 of) const { return reinterpret_cast<Header*>(regions[of]); }
  INLINE bool is_in_host_memory() const { return local != header(RANK); }
};

// Every kernel calls this first: a programmatic dependent launch may overlap the previous kernel.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

class Call {
 public:
  const Comm& comm;
  u32 epoch;
  bool is_healthy;  // may differ between threads, so no barrier depends on it

  INLINE explicit Call(const Comm& comm) : comm(comm) { wait_for_previous_kernel(); }

  // The whole block calls this after its first loads, so that both share one cache round trip.
  INLINE void read_state() {
    epoch = poll(&comm.local->epochs[blockIdx.x]);
    is_healthy = poll(&comm.local->healthy) == kSentinel;
  }

  // The whole block calls this once. The first warp waits until all have read the epoch, and the
  // others go on. That warp also advances the copies of blocks that were not launched.
  INLINE void advance_epoch() const {
    if (threadIdx.x >= 32) {
      asm volatile("barrier.arrive 1, %0;" :: "r"(blockDim.x) : "memory");
      return;
    }
    asm volatile("barrier.sync 1, %0;" :: "r"(blockDim.x) : "memory");
    const u32 copy = blockIdx.x + threadIdx.x * gridDim.x;
    if (copy < MAX_BLOCKS) comm.local->epochs[copy] = epoch + 1;
  }

  // Call this only once the peers' blocks are known to run. A next kernel that filled the GPU while
  // we wait could keep out another channel's call, for which a peer waits in turn: a deadlock.
  static INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }

  INLINE Pack or_nan(const Pack& pack) const { return is_healthy ? pack : splat(kNan); }

  // Repeats `attempt`, which returns a bit for each peer that it still waits for.
  template <class Attempt>
  INLINE void spin_until(Attempt attempt) {
    if (!is_healthy) return;
    u64 since = 0;
    u32 gone = 0;
    for (u32 polls = 1;; ++polls) {
      const u32 missing = attempt();
      if (!missing) return;
      if (UNLIKELY(polls % kPollsPerCheck == 0) && !may_wait(missing, since, gone)) break;
    }
    is_healthy = false;
  }

  // Waits for a word or a pack from `sender`, and resets it to the sentinel.
  template <class T>
  INLINE T wait_and_reset(T* at, u32 sender) {
    T value = {};
    spin_until([&] { return u32(max_word(value = poll(at)) == kSentinel) << sender; });
    *at = splat<T>(kSentinel);
    return value;
  }

 private:
  INLINE bool may_wait(u32 missing, u64& since, u32& gone) const {
    if (poll(&comm.local->healthy) != kSentinel) return false;
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (since == 0) since = now;

    // `gone` was read before the latest polls, so what those peers sent would be here by now.
    const u32 failure = missing & gone                                 ? PEER_LEFT
                        : now > since && now - since > comm.timeout_ns ? TIMEOUT
                        : poll(&comm.status[1])                       ? CANCELLED
                                                                       : 0;
    if (failure) return fail(failure, missing & gone ? missing & gone : missing);
#pragma unroll 1
    for (u32 rank = 0; rank < WORLD; ++rank) {
      gone |= u32(poll(&comm.header(RANK)->present[rank]) != kSentinel) << rank;
    }
    __threadfence_system();
    return true;
  }

  // Tells the host and the peers. A trap would destroy the CUDA context, and rule out a rollback.
  INLINE bool fail(u32 failure, u32 peers) const {
    if (atomicExch(&comm.local->healthy, 0) == kSentinel) {
      store(&comm.status[0], failure << 8 | (__ffs(peers) - 1));
#pragma unroll 1
      for (u32 rank = 0; rank < WORLD; ++rank) store(&comm.header(rank)->present[RANK], 0);
      __threadfence_system();
    }
    return false;
  }
};
