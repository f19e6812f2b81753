// One call on a channel: which half of it the call uses, and when it gives up on a peer.
//
// Calls alternate between two halves, with no closing barrier. Every call needs something from all
// peers, so a rank that starts call k + 2 knows that all have started k + 1, and so finished k.
// The epoch that picks the half is on the device, since a graph would freeze a host value.
//
// Compiled for each rank: WORLD, RANK and the other upper-case names come from kernels_cuda.py.
#pragma once
#include "pack.cuh"

constexpr u32 kEmpty = 0xFFFFFFFFu;  // every word of a new region
constexpr u32 kPollsPerCheck = 256;

struct Header {
  u32 present[PROTOCOL_OFFSET / 4];  // cleared by a peer that will send nothing more
  u32 epochs[MAX_BLOCKS];            // all equal: a copy for each block needs no atomics
  u32 healthy;
  alignas(128) u32 ready[2][2][MAX_BLOCKS][MAX_RANKS];  // by half, leg, block and sender
};
static_assert(sizeof(Header) <= HEADER_BYTES && MAX_BLOCKS <= 32);

// A region is a header, two inboxes that peers push into, and two outboxes that they pull from.
struct Link {
  char* regions[MAX_RANKS];
  Header* local;  // holds `epochs` and `healthy`, in device memory on any transport
  u32* mailbox;   // host memory: [0] is our error word, [1] the host's cancel word
  u64 timeout_ns;
  u64 inbox_bytes;
  u64 outbox_bytes;

  INLINE Header* header(u32 of) const { return reinterpret_cast<Header*>(regions[of]); }
  INLINE bool is_in_host_memory() const { return local != header(RANK); }
};

// Every kernel may start before the one ahead of it has ended, so this comes first.
INLINE void await_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

class Call {
 public:
  const Link& link;
  u32 epoch;
  bool is_healthy;  // may differ between threads, so no barrier depends on it

  INLINE explicit Call(const Link& link) : link(link) { await_last_kernel(); }

  // By the whole block, after its first loads: the two then take one trip to the cache.
  INLINE void read_state() {
    epoch = poll(&link.local->epochs[blockIdx.x]);
    is_healthy = poll(&link.local->healthy) == kEmpty;
  }

  // Once a call, by the whole block. The first warp waits until all have read the epoch, and the
  // others go on. It also steps the copies of blocks that were not launched.
  INLINE void step_epoch() const {
    if (threadIdx.x >= 32) {
      asm volatile("barrier.arrive 1, %0;" :: "r"(blockDim.x) : "memory");
      return;
    }
    asm volatile("barrier.sync 1, %0;" :: "r"(blockDim.x) : "memory");
    const u32 copy = blockIdx.x + threadIdx.x * gridDim.x;
    if (copy < MAX_BLOCKS) link.local->epochs[copy] = epoch + 1;
  }

  // Only once the peers' blocks are known to run. A next kernel that filled the GPU while we wait
  // could keep out another channel's call, for which a peer waits in turn.
  static INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }

  INLINE Pack or_poison(const Pack& pack) const { return is_healthy ? pack : repeated(kNan); }

  // Repeats `attempt`, which returns a bit for each peer that it still waits for.
  template <class Attempt>
  INLINE void until(Attempt attempt) {
    if (!is_healthy) return;
    u64 since = 0;
    u32 gone = 0;
    for (u32 polls = 1;; ++polls) {
      const u32 missing = attempt();
      if (!missing) return;
      if (RARELY(polls % kPollsPerCheck == 0) && !may_wait(missing, since, gone)) break;
    }
    is_healthy = false;
  }

  // Waits for a word or a pack that `sender` posts, and empties it again.
  template <class T>
  INLINE T take(T* at, u32 sender) {
    T value = {};
    until([&] { return u32(largest(value = poll(at)) == kEmpty) << sender; });
    *at = repeated<T>(kEmpty);
    return value;
  }

 private:
  INLINE bool may_wait(u32 missing, u64& since, u32& gone) const {
    if (poll(&link.local->healthy) != kEmpty) return false;
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (since == 0) since = now;

    // `gone` was read before the latest polls, so what those peers sent would be here by now.
    const u32 failure = missing & gone                                 ? PEER_LEFT
                        : now > since && now - since > link.timeout_ns ? TIMEOUT
                        : poll(&link.mailbox[1])                       ? CANCELLED
                                                                       : 0;
    if (failure) return fail(failure, missing & gone ? missing & gone : missing);
#pragma unroll 1
    for (u32 rank = 0; rank < WORLD; ++rank) {
      gone |= u32(poll(&link.header(RANK)->present[rank]) != kEmpty) << rank;
    }
    __threadfence_system();
    return true;
  }

  // A trap would take the CUDA context with it, and so rule out a rollback.
  INLINE bool fail(u32 failure, u32 peers) const {
    if (atomicExch(&link.local->healthy, 0) == kEmpty) {
      post(&link.mailbox[0], failure << 8 | (__ffs(peers) - 1));
#pragma unroll 1
      for (u32 rank = 0; rank < WORLD; ++rank) post(&link.header(rank)->present[RANK], 0);
      __threadfence_system();
    }
    return false;
  }
};
