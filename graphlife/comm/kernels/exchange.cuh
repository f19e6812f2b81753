// One exchange between a block and the same block of every peer. It moves *cells*: a pack each,
// and for some cargoes a one-word note beside it.
//
// Push: a sender writes into each peer's inbox, and the receiver polls its own. That is one posted
// write, with no round trip. A word with every bit set means "not here yet". Each word is checked
// on its own, because a 16-byte store may arrive in pieces, and the receiver empties it again. So
// an inbox is empty between calls, and each call may lay it out as it likes.
//
// Pull: a sender writes into its own outbox and raises a flag at each peer, which then reads it.
//
// A *slot* holds the cells of one warp from one rank, then their notes. A warp's slots lie side by
// side, so that one address and constant offsets reach them all.
#pragma once
#include "call.cuh"

enum class Way { kPush, kPull };
enum class Fan { kSameToAll, kOwnToEach };
enum class Stage { kOnly, kFirst, kSecond };

// A pushed kEmpty travels as kEscape. Both are NaN to every sum, so numbers need nothing more. For
// bits, a pack with either pattern gets a note that tells them apart.
enum class Cargo { kNumbers, kNotedNumbers, kBits };
constexpr u32 kEscape = kEmpty - 1;

// What one cell held on every rank, in rank order.
struct Parcel {
  Pack packs[WORLD];
  u32 notes[WORLD];
  bool has_note;
};

// A `Source` has `pack(rank, cell)`: where this rank keeps that cell of what `rank` gets. For noted
// numbers it also has `has_note(cell)` and `note(rank, cell)`.

// A small call's time goes into instructions and trips to the cache, so it gets straight code with
// one pack for each thread. A large call's goes into bytes, so it gets loops with many loads.
template <Way way, bool is_small>
struct Gait {
  static constexpr bool kPush = way == Way::kPush;
  static constexpr bool kSmall = is_small;
};

constexpr int kInFlight = 4;  // packs that a thread of a large call loads at once

template <Way kWay, class Run>
INLINE void with_gait(const Link& link, u32 packs, Run run) {
  if (kWay == Way::kPush && packs <= blockDim.x) {
    run(Gait<kWay, true>{});
  } else {
    run(Gait<kWay, false>{});
  }
  // A cell or a flag must be empty before a peer writes it again. In a GPU's memory the two writes
  // meet in its cache. To the host's they take different links, and a kernel's end may not wait.
  if (RARELY(link.is_in_host_memory())) asm volatile("fence.acq_rel.sys;" ::: "memory");
}

template <class Gait, Fan kFan, Cargo kCargo, Stage kStage = Stage::kOnly>
class Leg {
  static constexpr bool kPush = Gait::kPush;
  static constexpr bool kEach = kFan == Fan::kOwnToEach;
  static constexpr bool kNoted = kCargo == Cargo::kNotedNumbers;
  static constexpr bool kEscapes = kPush && kCargo == Cargo::kBits;
  static constexpr u32 kSlots = kPush || kEach ? WORLD - 1 : 1;
  static constexpr u32 kSlotBytes = 32 * (sizeof(Pack) + (kCargo == Cargo::kNumbers ? 0 : 4));
  // Of two legs, the first sends each its own and the second the same to all.
  static constexpr u32 kFirstSlot = kStage == Stage::kSecond ? WORLD - 1 : 0;
  static constexpr u32 kWarpBytes =
      kSlotBytes * (kStage == Stage::kOnly ? kSlots : WORLD - 1 + (kPush ? WORLD - 1 : 1));

 public:
  // Each block has room for `cells` cells.
  INLINE Leg(Call& call, u32 cells)
      : call_(call), start_(HEADER_BYTES + u64(blockIdx.x * ((cells + 31) / 32)) * kWarpBytes) {}

  // Sends the first `count` cells of `source`, then calls `use(cell, parcel)` for each, even on a
  // broken channel. By the whole block, as the first thing in a call.
  template <class Source, class Use>
  INLINE void exchange(u32 count, const Source& source, Use use) {
    constexpr int kBatch = batch(kEach ? WORLD : 2);
    Parcel parts[kBatch] = {};
    const auto fetch = [&](u32 first) {
      visit<kBatch>(first, count, [&](int n, u32 cell) { read(source, cell, parts[n]); });
    };
    fetch(threadIdx.x);
    call_.read_state();
    for (u32 first = threadIdx.x; first < count && call_.is_healthy;) {
      visit<kBatch>(first, count, [&](int n, u32 cell) { write(cell, parts[n]); });
      if (Gait::kSmall) break;
      fetch(first += kBatch * blockDim.x);
    }
    call_.step_epoch();
    seal();

    const auto add_own = [&](u32 cell, Parcel& parcel) {
      if constexpr (Gait::kSmall) {
        parcel.packs[RANK] = parts[0].packs[RANK];
        parcel.notes[RANK] = parts[0].notes[RANK];
        parcel.has_note = parts[0].has_note;
      } else {
        read_part(source, RANK, cell, parcel);
      }
    };
    collect(count, add_own, use);
  }

  // Sends one cell to all.
  INLINE void share(u32 cell, const Pack& pack) const {
    Parcel parts = {};
    parts.packs[RANK] = pack;
    if (call_.is_healthy) write(cell, parts);
  }

  // Like `exchange`, for cells that have been shared. Parcels lack this rank's part.
  template <class Use>
  INLINE void receive(u32 count, Use use) {
    seal();
    collect(count, [](u32, Parcel&) {}, use);
  }

  // Small pushes of numbers can also be put together from these three.
  INLINE void give(u32 receiver, u32 cell, const Pack& data) const {
    if (call_.is_healthy) put(receiver, cell, data);
  }

  INLINE Pack take(u32 sender, u32 cell) { return call_.take(pack(sender, RANK, cell), sender); }

  template <class Use>
  INLINE void take_all(u32 cell, const Pack& own, Use use) {
    collect_batch<1>(cell, cell + 1, [&](u32, Parcel& parcel) { parcel.packs[RANK] = own; }, use);
  }

 private:
  // How many cells of so many packs a thread works on at once.
  static constexpr int batch(int packs) {
    return !Gait::kSmall && packs < kInFlight ? kInFlight / packs : 1;
  }

  template <int kBatch, class Job>
  static INLINE void visit(u32 first, u32 count, Job job) {
    UNROLLED for (int n = 0; n < kBatch; ++n) {
      if (first + n * blockDim.x < count) job(n, first + n * blockDim.x);
    }
  }

  // Each rank counts from itself, so that they do not all write to the same peer first.
  static INLINE u32 peer(u32 n) { return (RANK + 1 + n) % WORLD; }

  INLINE char* slot(u32 sender, u32 receiver, u32 cell) const {
    const Link& link = call_.link;
    const u32 holder = kPush ? receiver : sender, other = kPush ? sender : receiver;
    const u32 position = kFirstSlot + (kSlots == 1 ? 0 : other - (other > holder));
    const u64 box = kPush ? (call_.epoch % 2 ? link.inbox_bytes : 0)
                          : (call_.epoch % 2 ? link.outbox_bytes : 0) + 2 * link.inbox_bytes;
    return link.regions[holder] + (box + start_ + cell / 32 * kWarpBytes) + position * kSlotBytes;
  }
  INLINE Pack* pack(u32 sender, u32 receiver, u32 cell) const {
    return reinterpret_cast<Pack*>(slot(sender, receiver, cell)) + cell % 32;
  }
  INLINE u32* note(u32 sender, u32 receiver, u32 cell) const {
    return reinterpret_cast<u32*>(slot(sender, receiver, cell) + 32 * sizeof(Pack)) + cell % 32;
  }
  INLINE u32* flag(u32 sender, u32 receiver) const {
    auto& ready = call_.link.header(receiver)->ready;
    return &ready[call_.epoch % 2][kStage == Stage::kSecond][blockIdx.x][sender];
  }

  template <class Source>
  static INLINE void read_part(const Source& source, u32 rank, u32 cell, Parcel& parts) {
    parts.packs[rank] = load(source.pack(rank, cell));
    if constexpr (kNoted) {
      parts.has_note = source.has_note(cell);
      load_if(parts.has_note, source.note(rank, cell), parts.notes[rank]);
    }
  }

  // What goes to all is this rank's part. A small call also keeps that part for its parcel.
  template <class Source>
  static INLINE void read(const Source& source, u32 cell, Parcel& parts) {
    UNROLLED for (int n = 0; kEach && n < WORLD - 1; ++n) read_part(source, peer(n), cell, parts);
    if (!kEach || Gait::kSmall) read_part(source, RANK, cell, parts);
  }

  INLINE void put(u32 receiver, u32 cell, Pack data) const {
    UNROLLED for (u32& word : data.words) word = kPush ? min(word, kEscape) : word;
    post(pack(RANK, receiver, cell), data);
  }

  INLINE void write(u32 cell, const Parcel& parts) const {
    UNROLLED for (int n = 0; n < kSlots; ++n) {
      put(peer(n), cell, parts.packs[kEach ? peer(n) : RANK]);
    }
    if (kNoted && parts.has_note) {
      UNROLLED for (int n = 0; n < kSlots; ++n) {
        post(note(RANK, peer(n), cell), min(parts.notes[peer(n)], kEscape));
      }
    }
    if (const Pack& data = parts.packs[RANK]; kEscapes && largest(data) >= kEscape) {
      u32 were_empty = 0;
      UNROLLED for (int w = 0; w < 4; ++w) were_empty |= u32(data.words[w] == kEmpty) << w;
      UNROLLED for (int n = 0; n < kSlots; ++n) post(note(RANK, peer(n), cell), were_empty);
    }
  }

  // Pull only: tells the peers that this block's cells are written, and waits for theirs.
  INLINE void seal() {
    if constexpr (!kPush) {
      call_.is_healthy = __syncthreads_and(call_.is_healthy);
      if (threadIdx.x < WORLD - 1 && call_.is_healthy) {
        const u32 other = peer(threadIdx.x);
        asm volatile("st.release.sys.global.u32 [%0], 0;" :: "l"(flag(RANK, other)) : "memory");
        u32* const own = flag(other, RANK);
        call_.until([&] {
          u32 word;
          asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(word) : "l"(own) : "memory");
          return u32(word == kEmpty) << other;
        });
        *own = kEmpty;
      }
      call_.is_healthy = __syncthreads_and(call_.is_healthy);
    }
  }

  template <class AddOwn, class Use>
  INLINE void collect(u32 count, AddOwn add_own, Use use) {
    constexpr int kBatch = batch(WORLD);
    for (u32 first = threadIdx.x; first < count; first += kBatch * blockDim.x) {
      collect_batch<kBatch>(first, count, add_own, use);
      if (Gait::kSmall) break;
    }
  }

  template <int kBatch, class AddOwn, class Use>
  INLINE void collect_batch(u32 first, u32 count, AddOwn add_own, Use use) {
    Parcel parcels[kBatch] = {};
    u32 wanted[kBatch] = {};
    visit<kBatch>(first, count, [&](int n, u32 cell) {
      wanted[n] = (1u << WORLD) - 1 - (1u << RANK);
      add_own(cell, parcels[n]);
    });
    call_.until([&] {
      UNROLLED for (int n = 0; n < kBatch; ++n) get(first + n * blockDim.x, wanted[n], parcels[n]);
      u32 missing = 0;
      UNROLLED for (int n = 0; n < kBatch; ++n) missing |= wanted[n] = absent(parcels[n]);
      return missing;
    });
    call_.let_next_kernel_start();
    visit<kBatch>(first, count, [&](int n, u32 cell) {
      if constexpr (kEscapes) unescape(cell, parcels[n]);
      use(cell, parcels[n]);
      UNROLLED for (int p = 0; kPush && p < WORLD - 1; ++p) {
        *pack(peer(p), RANK, cell) = repeated(kEmpty);
        if (kNoted && parcels[n].has_note) *note(peer(p), RANK, cell) = kEmpty;
      }
    });
  }

  INLINE void get(u32 cell, u32 senders, Parcel& parcel) const {
    UNROLLED for (int n = 0; n < WORLD - 1; ++n) {
      const u32 from = peer(n);
      const bool is_wanted = (WORLD == 2 && Gait::kSmall) || senders >> from & 1;
      poll_if(is_wanted, pack(from, RANK, cell), parcel.packs[from]);
      if (kNoted) poll_if(is_wanted && parcel.has_note, note(from, RANK, cell), parcel.notes[from]);
    }
  }

  static INLINE u32 absent(const Parcel& parcel) {
    u32 senders = 0;
    UNROLLED for (int n = 0; kPush && n < WORLD - 1; ++n) {
      const u32 from = peer(n);
      senders |= u32(max(largest(parcel.packs[from]), parcel.notes[from]) == kEmpty) << from;
    }
    return senders;
  }

  INLINE void unescape(u32 cell, Parcel& parcel) {
    u32 escaped = 0, were_empty = 0;  // a bit, and four bits, for each rank
    UNROLLED for (int n = 0; n < WORLD - 1; ++n) {
      escaped |= u32(largest(parcel.packs[peer(n)]) == kEscape) << peer(n);
    }
    if (!escaped) return;
    for (; escaped; escaped &= escaped - 1) {
      const u32 sender = __ffs(escaped) - 1;
      were_empty |= call_.take(note(sender, RANK, cell), sender) << 4 * sender;
    }
    UNROLLED for (int bit = 0; bit < 4 * WORLD; ++bit) {
      parcel.packs[bit / 4].words[bit % 4] |= were_empty >> bit & 1;
    }
  }

  Call& call_;
  const u64 start_;  // of this block, in the first box
};
