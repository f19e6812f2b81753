// One call on a channel: its turn, which half of the double buffer it uses, whether the peers make
// the same call, and when it gives up.
//
// Calls alternate between two halves, with no closing barrier between ranks. Every call needs
// something from all peers, so a rank that starts call k + 2 knows that all have started k + 1, and
// so finished k. The epoch that picks the half is on the device, since a graph would freeze it.
//
// A block sends nothing until it knows that no other call of this rank runs on the channel.
//
// Each block sends its peers the call's *tag*, a hash of its description, ahead of its data. Only
// the first warp reads their tags, while it polls for data. The others do not wait for that, so a
// block that turns out to have failed overwrites all its results with NaN before it ends.
//
// Each rank compiles its own: WORLD, RANK and the other constants come from kernels_cuda.py.
#pragma once
#include "pack.cuh"

// Declares an entry point. Tensors are parameters of their own, not fields of the source's `Shape`,
// which lets the audit prove that they are pointers.
#define KERNEL(name) extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) graphlife_##name
#define CONSTANT(Type) const __grid_constant__ Type
#define COLLECTIVE(name, ...)                                           \
  KERNEL(name)(CONSTANT(Comm) comm, CONSTANT(Shape) shape, __VA_ARGS__, \
               CONSTANT(Description) description)

// Keeps what follows a failure or a long wait from between the instructions of a healthy call.
#define COLD __device__ __noinline__

constexpr u32 kSentinel = 0xFFFFFFFFu;  // every word of a new region; a flag is raised by a 0
constexpr u32 kPollsPerCheck = 256;
constexpr u32 kPollsPerHostRead = 4096;  // about a millisecond, since that read crosses the link
constexpr u32 kDescriptionWords = DESCRIPTION_BYTES / 4;
constexpr u64 kDescriptionTimeoutNs = 1000000000;

struct Header {
  u32 present[STATE_OFFSET / 4];  // cleared by a peer that will send nothing more
  u32 finished;                   // grows by MAX_BLOCKS with each call that ends well
  u32 failure;                    // set by the first thread that gives up
  u64 started;                    // grows by 2^32 with each call that starts
  u32 failed_call[kDescriptionWords];
  alignas(128) u32 tags[2][MAX_BLOCKS][MAX_RANKS];  // by half, block and sender
  u32 ready[2][2][MAX_BLOCKS][MAX_RANKS];           // by half, stage, block and sender
};
static_assert(sizeof(Header) <= HEADER_BYTES && MAX_BLOCKS == 16);

// `HostFlags`, in host memory.
struct Status {
  u32 error;
  u32 cancel;
  u32 own_call[kDescriptionWords];
  u32 peer_call[kDescriptionWords];
};

// What a kernel knows of its channel and its call. Each rank's region is a header, two receive
// buffers that peers push into, and two send buffers that they pull from.
struct Comm {
  char* regions[MAX_RANKS];
  Header* local;  // holds `finished`, `failure` and `started`, in device memory on any transport
  Status* status;
  u64 timeout_ns;
  u64 recv_bytes;
  u64 send_bytes;
  u32 tag;  // never the sentinel

  INLINE Header* header(u32 of) const { return reinterpret_cast<Header*>(regions[of]); }
  INLINE bool is_in_host_memory() const { return local != header(RANK); }
  INLINE u32* tag_at(u32 epoch, u32 sender, u32 receiver, u32 block) const {
    return &header(receiver)->tags[epoch % 2][block][0] + sender;
  }
  INLINE bool has_left(u32 rank) const { return poll(&header(RANK)->present[rank]) != kSentinel; }
};

// It is read only after a failure, so it is the last parameter, behind those that every call reads.
struct Description {
  u32 words[kDescriptionWords];
};

// Every kernel calls this before it touches a tensor or a buffer: a programmatic dependent launch
// may overlap the previous kernel.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE u64 now_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// A block's place in `Header::started`, which tells its epoch, and whether blocks of two calls mix.
//
// Each block adds its call's mark, but the first adds what makes the call's total 2^32. So the high
// word is the epoch, and the low word counts marks: up from zero until the first block has come,
// and then up to zero. A mark ends in the bits 0001, so the last four bits are that count.
class Ticket {
 public:
  // It may be drawn while the previous call still runs, since all blocks of that call drew theirs
  // before they let this kernel start.
  INLINE explicit Ticket(const Comm& comm) : mark_((comm.tag & 0x0FFFFFF0u) | 1) {
    const u64 step = blockIdx.x ? mark_ : (1ull << 32) - (gridDim.x - 1) * mark_;
    fetch_add_if(threadIdx.x == 0, &comm.local->started, step, before_);
  }

  // These two are for the block's first thread. The counter starts at minus one.
  INLINE u32 epoch() const { return (before_ + 1) >> 32; }
  INLINE bool has_only_own_marks() const {
    const u32 marks = before_ + 1, count = marks % MAX_BLOCKS;
    return marks == count * mark_ || marks == (count - MAX_BLOCKS) * mark_;
  }

 private:
  u32 mark_;
  u64 before_ = 0;
};

// What the threads of a block share of their call.
struct alignas(16) BlockState {
  u32 epoch;
  u32 first, room;  // it is the block's turn if `finished` is one of `room` values from `first` on
  u32 error;        // the error word, if this block was the first to give up
};
__shared__ BlockState block_state;

// Stops this rank's other threads. A trap would end the CUDA context, and rule out a rollback.
INLINE void give_up(const Comm& comm, u32 failure, u32 peer) {
  if (atomicExch(&comm.local->failure, 0) == kSentinel) block_state.error = failure << 8 | peer;
}

// What a thread remembers while it waits.
struct Wait {
  u64 since;
  u32 gone;  // a bit for each peer that has left
  bool is_over;
};

// Looks for a reason to stop waiting for the `missing` peers.
COLD Wait review(const Comm& comm, u32 epoch, u32 polls, u32 missing, Wait wait) {
  const Wait over = {0, 0, true};
  if (poll(&comm.local->failure) != kSentinel) return over;
#pragma unroll 1
  for (u32 rank = 0; rank < WORLD; ++rank) {
    const u32 found = poll(comm.tag_at(epoch, rank, RANK, 0));  // every grid has a first block
    if (found != kSentinel && found != comm.tag) return give_up(comm, MISMATCH, rank), over;
  }
  const u64 now = now_ns(), since = wait.since ? wait.since : now;
  const bool is_cancelled = polls % kPollsPerHostRead == 0 && poll(&comm.status->cancel);

  // `gone` was read before the latest polls, so what those peers sent would be here by now.
  const u32 lost = missing & wait.gone;
  const u32 failure = lost                                           ? PEER_LEFT
                      : now > since && now - since > comm.timeout_ns ? TIMEOUT
                      : is_cancelled                                 ? CANCELLED
                                                                     : 0;
  if (failure) return give_up(comm, failure, __ffs(lost ? lost : missing) - 1), over;
  u32 gone = wait.gone;
#pragma unroll 1
  for (u32 rank = 0; rank < WORLD; ++rank) gone |= u32(comm.has_left(rank)) << rank;
  if (gone != wait.gone) __threadfence_system();
  return {since, gone, false};
}

// Tells the peers and then the host. Both ranks of a mismatch get here, and each leaves its
// description for the other to read.
COLD void report(const Comm& comm, const Description& description, u32 epoch, u32 error) {
#pragma unroll 1
  for (u32 n = 0; n < kDescriptionWords; ++n) {
    store(&comm.header(RANK)->failed_call[n], description.words[n]);
    store(&comm.status->own_call[n], description.words[n]);
  }
  // Take back the tags, so that a peer that comes too late fails this call too. Its own result
  // would be right, but it could not know that ours is NaN.
#pragma unroll 1
  for (u32 n = 0; error >> 8 != MISMATCH && n < WORLD * MAX_BLOCKS; ++n) {
    store(comm.tag_at(epoch, RANK, n / MAX_BLOCKS, n % MAX_BLOCKS), kSentinel);
  }
  __threadfence_system();
#pragma unroll 1
  for (u32 rank = 0; rank < WORLD; ++rank) store(&comm.header(rank)->present[RANK], 0);

  if (const u32 peer = error & 0xFF; error >> 8 == MISMATCH) {
    const u64 end = now_ns() + kDescriptionTimeoutNs;
    while (!comm.has_left(peer) && now_ns() < end) {}
    const u32 words = comm.has_left(peer) ? kDescriptionWords : 0;
    __threadfence_system();
#pragma unroll 1
    for (u32 n = 0; n < words; ++n) {
      store(&comm.status->peer_call[n], poll(&comm.header(peer)->failed_call[n]));
    }
  }
  __threadfence_system();
  store(&comm.status->error, error);
  __threadfence_system();
}

class Call {
 public:
  const Comm& comm;
  u32 epoch;
  u64 recv_start;   // of this call's receive buffer, after the header
  bool is_healthy;  // may differ between threads, so no barrier depends on it

  INLINE Call(const Comm& comm, const Description& description)
      : comm(comm), description_(description), ticket_(comm) {
    wait_for_previous_kernel();
  }

  // The whole block calls this after its first loads, so that all share one cache round trip.
  INLINE void begin() {
    const u32 finished = load(&comm.local->finished);
    u32* sent_tag = nullptr;
    if (has_peer()) sent_tag = computed_now(comm.tag_at(0, RANK, threadIdx.x, blockIdx.x));
    if (threadIdx.x == 0) {
      const u32 room = ticket_.has_only_own_marks() ? MAX_BLOCKS : 0;
      block_state = {ticket_.epoch(), ticket_.epoch() * MAX_BLOCKS - 1, room, 0};
    }
    __syncthreads();
    const BlockState state = block_state;
    epoch = state.epoch;
    recv_start = computed_now(epoch % 2 ? comm.recv_bytes : 0);
    // Every earlier call must have ended well. So after one failure, no call sends or waits.
    is_healthy = finished - state.first < state.room;
    peer_tag_ = has_peer() ? kSentinel : comm.tag;
    store_if(has_peer() && is_healthy, sent_tag + epoch % 2 * MAX_BLOCKS * MAX_RANKS, comm.tag);
    received_tag_ = computed_now(comm.tag_at(epoch, threadIdx.x, RANK, blockIdx.x));
  }

  // The whole block calls this last, and it is a barrier. If any of its threads has failed, it
  // returns false, after `spoil(n)` for each n below `count` has overwritten the block's results.
  template <class Spoil>
  INLINE bool end(u32 count, Spoil spoil) {
    if (UNLIKELY(peer_tag_ != comm.tag || !is_healthy)) {
      spin_until([&] { return u32(peer_tag_ != comm.tag) << threadIdx.x % 32; });
      if (!is_healthy) give_up(comm, CONCURRENT, RANK);  // any other cause is recorded by now
    }
    store_if(has_peer() && is_healthy, received_tag_, kSentinel);
    const u32 blocks = blockIdx.x ? 1 : MAX_BLOCKS + 1 - gridDim.x;  // with those not launched
    const bool has_ended_well = __syncthreads_and(is_healthy);
    if (threadIdx.x == 0 && has_ended_well) add(&comm.local->finished, blocks);
    if (UNLIKELY(!has_ended_well)) {
#pragma unroll 1
      for (u32 n = threadIdx.x; n < count; n += blockDim.x) spoil(n);
      if (threadIdx.x == 0 && block_state.error) {
        report(comm, description_, epoch, block_state.error);
      }
    }
    // A cell or a flag must be reset before a peer writes it again. In GPU memory the two writes
    // meet in its cache. To host memory they take different links, and a kernel's end may not wait.
    if (UNLIKELY(comm.is_in_host_memory())) asm volatile("fence.acq_rel.sys;" ::: "memory");
    return has_ended_well;
  }

  // Call this only once the peers' blocks are known to run. A next kernel that filled the GPU while
  // we wait could keep out another channel's call, for which a peer waits in turn: a deadlock.
  static INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }

  // Repeats `attempt`, which returns a bit for each peer that it still waits for.
  template <class Attempt>
  INLINE void spin_until(Attempt attempt) {
    if (!is_healthy) return;
    Wait wait = {};
#pragma unroll 1
    for (u32 polls = 1;; ++polls) {
      poll_if(peer_tag_ != comm.tag, received_tag_, peer_tag_);
      const u32 missing = attempt();
      if (!missing) return;
      if (UNLIKELY(polls % kPollsPerCheck == 0)) {
        if ((wait = review(comm, epoch, polls, missing, wait)).is_over) break;
      }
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
  // Thread n of a block exchanges tags with rank n.
  static INLINE bool has_peer() { return threadIdx.x < WORLD && threadIdx.x != RANK; }

  const Description& description_;
  Ticket ticket_;
  u32* received_tag_;
  u32 peer_tag_;  // as last polled; our own tag in a thread that has no peer
};
