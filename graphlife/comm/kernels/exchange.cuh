// One exchange between a block and the same block of every peer. It moves *cells*: a pack each,
// and for some payloads one auxiliary (aux) word beside it.
//
// Push (Lamport style): a sender writes into each peer's receive buffer, which that peer polls.
// That is one posted write, with no round trip. A word that holds the sentinel has not arrived.
// Each word is checked on its own, because a 16-byte store may arrive in pieces. The receiver then
// resets it, so the buffer is all sentinels between calls, and each call may lay it out anew.
//
// Pull: a sender fills its own send buffer and raises a flag at each peer, which then reads it.
//
// A *slot* holds the cells of one warp from one rank, then their aux words. A warp's slots lie side
// by side, so that one address and constant offsets reach them all.
#pragma once
#include "call.cuh"

enum class Pattern { kAllGather, kAllToAll };  // all peers get the same cells, or each its own
enum class Stage { kOnly, kFirst, kSecond };   // of a one-shot, or of a two-shot

// Data that equals the sentinel is pushed as kEscape. Both are NaN to every sum, so numbers need
// nothing more. For kBits, a pack with either value gets an aux word that tells them apart.
enum class Payload { kNumbers, kNumbersWithAux, kBits };
constexpr u32 kEscape = kSentinel - 1;

// What one cell held on every rank, in rank order.
struct RankValues {
  Pack packs[WORLD];
  u32 aux[WORLD];
  bool has_aux;
};

// A `Source` has `pack(rank, cell)`: where this rank keeps that cell of what `rank` gets. For
// kNumbersWithAux it also has `has_aux(cell)` and `aux(rank, cell)`.

// A small call is bound by instructions and cache latency, so it gets straight-line code with one
// pack for each thread. A large call is bound by bandwidth, so it gets loops with many loads.
// Each has kernels of its own, since a jump over the other's code would miss the instruction cache.
template <bool is_push, bool is_small>
struct LaunchPolicy {
  static constexpr bool kPush = is_push;
  static constexpr bool kSmall = is_small;
};
using SmallPush = LaunchPolicy<true, true>;
using Push = LaunchPolicy<true, false>;
using Pull = LaunchPolicy<false, false>;

constexpr int kInFlight = 4;  // packs that a thread of a large call loads at once

template <class Policy, Pattern kPattern, Payload kPayload, Stage kStage = Stage::kOnly>
class Exchange {
  static constexpr bool kPush = Policy::kPush;
  static constexpr bool kAllToAll = kPattern == Pattern::kAllToAll;
  static constexpr bool kHasAux = kPayload == Payload::kNumbersWithAux;
  static constexpr bool kEscapes = kPush && kPayload == Payload::kBits;
  static constexpr u32 kSlots = kPush || kAllToAll ? WORLD - 1 : 1;
  static constexpr u32 kSlotBytes = 32 * (sizeof(Pack) + (kPayload == Payload::kNumbers ? 0 : 4));
  // Of two stages, the first is an all-to-all and the second an all-gather.
  static constexpr u32 kFirstSlot = kStage == Stage::kSecond ? WORLD - 1 : 0;
  static constexpr u32 kWarpBytes =
      kSlotBytes * (kStage == Stage::kOnly ? kSlots : WORLD - 1 + (kPush ? WORLD - 1 : 1));

 public:
  // Each block has room for `cells` cells. In a small call, a thread has only its `own` cell.
  INLINE Exchange(Call& call, u32 cells, u32 own = threadIdx.x)
      : call_(call), start_(HEADER_BYTES + u64(blockIdx.x * ((cells + 31) / 32)) * kWarpBytes) {
    if constexpr (Policy::kSmall) start_ = computed_now(start_ + offset(own));
  }

  // Sends the first `count` cells of `source`, then calls `use(cell, values)` for each, even on a
  // broken channel. The whole block calls this, as the first thing in a call.
  template <class Source, class Use>
  INLINE void run(u32 count, const Source& source, Use use) {
    constexpr int kBatch = batch(kAllToAll ? WORLD : 2);
    RankValues parts[kBatch] = {};
    const auto fetch = [&](u32 first) {
      visit<kBatch>(first, count, [&](int n, u32 cell) { load_cell(source, cell, parts[n]); });
    };
    fetch(threadIdx.x);
    call_.begin();
    if constexpr (Policy::kSmall) {
      send_cell(threadIdx.x < count, threadIdx.x, parts[0]);
    } else {
      for (u32 first = threadIdx.x; first < count && call_.is_healthy;) {
        visit<kBatch>(first, count, [&](int n, u32 cell) { send_cell(true, cell, parts[n]); });
        fetch(first += kBatch * blockDim.x);
      }
    }
    barrier_with_peers();

    const auto add_own = [&](u32 cell, RankValues& values) {
      if constexpr (Policy::kSmall) {
        values.packs[RANK] = parts[0].packs[RANK];
        values.aux[RANK] = parts[0].aux[RANK];
        values.has_aux = parts[0].has_aux;
      } else {
        load_part(source, RANK, cell, values);
      }
    };
    receive_cells(count, add_own, use);
  }

  // Sends one cell to all peers.
  INLINE void broadcast(u32 cell, const Pack& pack) const {
    RankValues parts = {};
    parts.packs[RANK] = pack;
    send_cell(true, cell, parts);
  }

  // Receives like `run`, for cells that the peers have broadcast. `use` gets no value of this rank.
  template <class Use>
  INLINE void receive(u32 count, Use use) {
    barrier_with_peers();
    receive_cells(count, [](u32, RankValues&) {}, use);
  }

  // Small pushes of numbers can also be put together from these three.
  INLINE void send_to(bool is_wanted, u32 receiver, u32 cell, Pack data) const {
    UNROLLED for (u32& word : data.words) word = kPush ? min(word, kEscape) : word;
    store_if(is_wanted && call_.is_healthy, pack(RANK, receiver, cell), data);
  }

  INLINE Pack receive_from(u32 sender, u32 cell) {
    return call_.wait_and_reset(pack(sender, RANK, cell), sender);
  }

  template <class Use>
  INLINE void receive_from_all(u32 cell, const Pack& own, Use use) {
    receive_batch<1>(cell, cell + 1, [&](u32, RankValues& all) { all.packs[RANK] = own; }, use);
  }

 private:
  // Returns how many cells a thread works on at once, if it loads `packs` packs for each.
  static constexpr int batch(int packs) {
    return !Policy::kSmall && packs < kInFlight ? kInFlight / packs : 1;
  }

  template <int kBatch, class Job>
  static INLINE void visit(u32 first, u32 count, Job job) {
    UNROLLED for (int n = 0; n < kBatch; ++n) {
      if (first + n * blockDim.x < count) job(n, first + n * blockDim.x);
    }
  }

  // Each rank counts from itself, so that they do not all write to the same peer first.
  static INLINE u32 peer(u32 n) { return (RANK + 1 + n) % WORLD; }

  static INLINE u32 offset(u32 cell) { return cell / 32 * kWarpBytes + cell % 32 * sizeof(Pack); }

  INLINE Pack* pack(u32 sender, u32 receiver, u32 cell) const {
    const Comm& comm = call_.comm;
    const u32 holder = kPush ? receiver : sender, other = kPush ? sender : receiver;
    const u32 position = kFirstSlot + (kSlots == 1 ? 0 : other - (other > holder));
    const u64 base = kPush ? call_.recv_start
                           : (call_.epoch % 2 ? comm.send_bytes : 0) + 2 * comm.recv_bytes;
    const u64 at = base + start_ + (Policy::kSmall ? 0 : offset(cell));
    return reinterpret_cast<Pack*>(comm.regions[holder] + at + position * kSlotBytes);
  }
  INLINE u32* aux(u32 sender, u32 receiver, u32 cell) const {
    return reinterpret_cast<u32*>(pack(sender, receiver, cell) - cell % 32 + 32) + cell % 32;
  }
  INLINE u32* flag(u32 sender, u32 receiver) const {
    auto& ready = call_.comm.header(receiver)->ready;
    return &ready[call_.epoch % 2][kStage == Stage::kSecond][blockIdx.x][sender];
  }

  template <class Source>
  static INLINE void load_part(const Source& source, u32 rank, u32 cell, RankValues& parts) {
    parts.packs[rank] = load(source.pack(rank, cell));
    if constexpr (kHasAux) {
      parts.has_aux = source.has_aux(cell);
      load_if(parts.has_aux, source.aux(rank, cell), parts.aux[rank]);
    }
  }

  // An all-to-all loads the peers' parts. A small one also loads this rank's, to keep it for `use`.
  template <class Source>
  static INLINE void load_cell(const Source& source, u32 cell, RankValues& out) {
    UNROLLED for (int n = 0; kAllToAll && n < WORLD - 1; ++n) load_part(source, peer(n), cell, out);
    if (!kAllToAll || Policy::kSmall) load_part(source, RANK, cell, out);
  }

  INLINE void send_cell(bool is_wanted, u32 cell, const RankValues& parts) const {
    UNROLLED for (int n = 0; n < kSlots; ++n) {
      send_to(is_wanted, peer(n), cell, parts.packs[kAllToAll ? peer(n) : RANK]);
    }
    if (!is_wanted || !call_.is_healthy) return;
    if (kHasAux && parts.has_aux) {
      UNROLLED for (int n = 0; n < kSlots; ++n) {
        store(aux(RANK, peer(n), cell), min(parts.aux[peer(n)], kEscape));
      }
    }
    if (const Pack& data = parts.packs[RANK]; kEscapes && max_word(data) >= kEscape) {
      u32 sentinels = 0;
      UNROLLED for (int w = 0; w < 4; ++w) sentinels |= u32(data.words[w] == kSentinel) << w;
      UNROLLED for (int n = 0; n < kSlots; ++n) store(aux(RANK, peer(n), cell), sentinels);
    }
  }

  // Pull only: tells the peers that this block's cells are written, and waits for theirs.
  INLINE void barrier_with_peers() {
    if constexpr (!kPush) {
      call_.is_healthy = __syncthreads_and(call_.is_healthy);
      if (threadIdx.x < WORLD - 1 && call_.is_healthy) {
        const u32 other = peer(threadIdx.x);
        asm volatile("st.release.sys.global.u32 [%0], 0;" :: "l"(flag(RANK, other)) : "memory");
        u32* const own = flag(other, RANK);
        call_.spin_until([&] {
          u32 word;
          asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(word) : "l"(own) : "memory");
          return u32(word == kSentinel) << other;
        });
        *own = kSentinel;
      }
      call_.is_healthy = __syncthreads_and(call_.is_healthy);
    }
  }

  template <class AddOwn, class Use>
  INLINE void receive_cells(u32 count, AddOwn add_own, Use use) {
    constexpr int kBatch = batch(WORLD);
    for (u32 first = threadIdx.x; first < count; first += kBatch * blockDim.x) {
      receive_batch<kBatch>(first, count, add_own, use);
      if (Policy::kSmall) break;
    }
  }

  template <int kBatch, class AddOwn, class Use>
  INLINE void receive_batch(u32 first, u32 count, AddOwn add_own, Use use) {
    RankValues values[kBatch] = {};
    u32 wanted[kBatch] = {};
    visit<kBatch>(first, count, [&](int n, u32 cell) {
      wanted[n] = (1u << WORLD) - 1 - (1u << RANK);
      add_own(cell, values[n]);
    });
    call_.spin_until([&] {
      UNROLLED for (int n = 0; n < kBatch; ++n) {
        poll_cell(first + n * blockDim.x, wanted[n], values[n]);
      }
      u32 missing = 0;
      UNROLLED for (int n = 0; n < kBatch; ++n) missing |= wanted[n] = missing_senders(values[n]);
      return missing;
    });
    call_.let_next_kernel_start();
    visit<kBatch>(first, count, [&](int n, u32 cell) {
      if constexpr (kEscapes) unescape(cell, values[n]);
      use(cell, values[n]);
      UNROLLED for (int p = 0; kPush && p < WORLD - 1; ++p) {
        *pack(peer(p), RANK, cell) = splat(kSentinel);
        if (kHasAux && values[n].has_aux) *aux(peer(p), RANK, cell) = kSentinel;
      }
    });
  }

  INLINE void poll_cell(u32 cell, u32 senders, RankValues& values) const {
    UNROLLED for (int n = 0; n < WORLD - 1; ++n) {
      const u32 from = peer(n);
      const bool is_wanted = (WORLD == 2 && Policy::kSmall) || senders >> from & 1;
      poll_if(is_wanted, pack(from, RANK, cell), values.packs[from]);
      if (kHasAux) poll_if(is_wanted && values.has_aux, aux(from, RANK, cell), values.aux[from]);
    }
  }

  static INLINE u32 missing_senders(const RankValues& values) {
    u32 senders = 0;
    UNROLLED for (int n = 0; kPush && n < WORLD - 1; ++n) {
      const u32 from = peer(n);
      senders |= u32(max(max_word(values.packs[from]), values.aux[from]) == kSentinel) << from;
    }
    return senders;
  }

  INLINE void unescape(u32 cell, RankValues& values) {
    u32 escaped = 0, sentinels = 0;  // a bit, and four bits, for each rank
    UNROLLED for (int n = 0; n < WORLD - 1; ++n) {
      escaped |= u32(max_word(values.packs[peer(n)]) == kEscape) << peer(n);
    }
    if (!escaped) return;
    for (; escaped; escaped &= escaped - 1) {
      const u32 sender = __ffs(escaped) - 1;
      sentinels |= call_.wait_and_reset(aux(sender, RANK, cell), sender) << 4 * sender;
    }
    UNROLLED for (int bit = 0; bit < 4 * WORLD; ++bit) {
      values.packs[bit / 4].words[bit % 4] |= sentinels >> bit & 1;
    }
  }

  Call& call_;
  u64 start_;  // in the first buffer: of this block, or in a small call of this thread's cell
};
