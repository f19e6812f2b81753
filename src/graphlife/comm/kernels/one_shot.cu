// One-shot all-reduce. Each rank writes its input into every peer's region, then polls its own
// region, so a call costs one posted write across the link and no round trip.
//
// Compiled per rank, with WORLD, RANK and the layout constants of one_shot.py defined.
//
// A word with every bit set means "not here yet". That pattern is a NaN in all three dtypes, so
// a sender swaps it for another NaN and every sum stays exact. Each word is checked on its own,
// because a 16-byte store may arrive in pieces. The reader restores the pattern.
//
// Calls alternate between two slots. A rank that starts call k + 2 has had data of call k + 1 from
// every peer, so they have all finished call k, and cleared its slot. The epoch that picks the slot
// is on the device, since a graph would freeze a host value. There is one per warp: a warp always
// serves the same bytes, whatever the size, so it is a channel of its own and needs no atomics.

using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 kEmpty = 0xFFFFFFFFu;
constexpr u32 kNan = 0x7FFF7FFFu;
constexpr u32 kPollsPerCheck = 256;

struct Params {
  const char* input;
  char* output;
  char* regions[MAX_RANKS];
  volatile u32* mailbox;  // host memory: [0] is our error word, [1] the host's cancel word
  u64 timeout_ns;
  u32 nbytes;
  u32 slot_bytes;
};

struct Header {
  u32 present[PROTOCOL_OFFSET / 4];  // cleared by a peer that will send nothing more
  u32 healthy;
  u32 padding[31];
  u32 epochs[MAX_BLOCKS * THREADS / 32];
};
static_assert(sizeof(Header) <= HEADER_BYTES);

struct alignas(16) Pack {
  u32 words[4];
};

struct Float32 {
  static __device__ float2 widen(u32 word) { return {__uint_as_float(word), 0.0f}; }
  static __device__ u32 narrow(float2 sum) { return __float_as_uint(sum.x); }
};

struct Float16 {
  static __device__ float2 widen(u32 word) {
    float2 pair;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
  }
  static __device__ u32 narrow(float2 sum) {
    u32 word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(sum.y), "f"(sum.x));
    return word;
  }
};

struct BFloat16 {
  static __device__ float2 widen(u32 word) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000u)};
  }
  static __device__ u32 narrow(float2 sum) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(sum.y), "f"(sum.x));
    return word;
  }
};

__device__ __forceinline__ Pack repeated(u32 word) { return {{word, word, word, word}}; }

__device__ __forceinline__ Pack poll(const char* at) {
  Pack pack;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]), "=r"(pack.words[3])
               : "l"(at)
               : "memory");
  return pack;
}

__device__ __forceinline__ void post(char* at, const Pack& pack) {
  asm volatile("st.volatile.global.v4.u32 [%4], {%0, %1, %2, %3};" ::"r"(pack.words[0]),
               "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3]), "l"(at)
               : "memory");
}

// Tensors may start and end off a 16-byte boundary, and differently on each rank.
__device__ __forceinline__ bool is_whole(const char* at, u32 bytes_left) {
  return bytes_left >= sizeof(Pack) && reinterpret_cast<u64>(at) % sizeof(Pack) == 0;
}

__device__ __forceinline__ Pack load(const char* at, u32 bytes_left) {
  if (is_whole(at, bytes_left)) return *reinterpret_cast<const Pack*>(at);
  Pack pack = repeated(0);
#pragma unroll
  for (u32 half = 0; half < 8; ++half) {
    if (2 * half < bytes_left) {
      pack.words[half / 2] |= u32(reinterpret_cast<const unsigned short*>(at)[half])
                              << (half % 2 * 16);
    }
  }
  return pack;
}

__device__ __forceinline__ void store(char* at, u32 bytes_left, const Pack& pack) {
  if (is_whole(at, bytes_left)) {
    *reinterpret_cast<Pack*>(at) = pack;
    return;
  }
#pragma unroll
  for (u32 half = 0; half < 8; ++half) {
    if (2 * half < bytes_left) {
      reinterpret_cast<unsigned short*>(at)[half] = pack.words[half / 2] >> (half % 2 * 16);
    }
  }
}

__device__ __forceinline__ volatile Header* header(const Params& p, int rank) {
  return reinterpret_cast<volatile Header*>(p.regions[rank]);
}

__device__ __forceinline__ char* slot(const Params& p, u32 epoch, int from, int to) {
  const u32 sender = (from - to - 1 + WORLD) % WORLD;
  return p.regions[to] + HEADER_BYTES + u64(epoch % 2 * (WORLD - 1) + sender) * p.slot_bytes;
}

// Decides when a wait is over. Only a late peer makes a thread come here.
struct Patience {
  u64 since = 0;
  u32 gone = 0;

  __device__ bool is_spent(const Params& p, u32 missing) {
    volatile Header* own = header(p, RANK);
    if (own->healthy != kEmpty) return true;
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (since == 0) since = now;

    // `gone` was read before the latest polls, so what those peers sent would be here by now.
    if (missing & gone) return fail(p, PEER_LEFT, missing & gone);
    if (now > since && now - since > p.timeout_ns) return fail(p, TIMEOUT, missing);
    if (p.mailbox[1]) return fail(p, CANCELLED, missing);
#pragma unroll
    for (int peer = 0; peer < WORLD; ++peer) gone |= u32(own->present[peer] != kEmpty) << peer;
    __threadfence_system();
    return false;
  }

  // A trap would take the CUDA context with it, and so rule out a rollback.
  static __device__ bool fail(const Params& p, u32 failure, u32 peers) {
    if (atomicExch(const_cast<u32*>(&header(p, RANK)->healthy), 0) == kEmpty) {
      p.mailbox[0] = failure << 8 | (__ffs(peers) - 1);
#pragma unroll
      for (int peer = 0; peer < WORLD; ++peer) header(p, peer)->present[RANK] = 0;
      __threadfence_system();
    }
    return true;
  }
};

// Fills `packs` with every peer's part at `offset`. False if the channel broke instead.
__device__ __forceinline__ bool receive(const Params& p, u32 epoch, u32 offset,
                                        Pack (&packs)[WORLD]) {
  Patience patience;
  for (u32 polls = 1;; ++polls) {
#pragma unroll
    for (int peer = 0; peer < WORLD; ++peer) {
      if (peer != RANK) packs[peer] = poll(slot(p, epoch, peer, RANK) + offset);
    }
    u32 missing = 0;
#pragma unroll
    for (int peer = 0; peer < WORLD; ++peer) {
      if (peer == RANK) continue;
      const u32(&words)[4] = packs[peer].words;
      missing |= u32(max(max(words[0], words[1]), max(words[2], words[3])) == kEmpty) << peer;
    }
    if (!missing) return true;
    if (polls % kPollsPerCheck == 0 && patience.is_spent(p, missing)) return false;
  }
}

// In rank order and in fp32, so that all ranks get the same bits.
template <class Dtype>
__device__ __forceinline__ Pack sum(const Pack (&packs)[WORLD]) {
  Pack result;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    float2 total = Dtype::widen(packs[0].words[word]);
#pragma unroll
    for (int rank = 1; rank < WORLD; ++rank) {
      const float2 part = Dtype::widen(packs[rank].words[word]);
      total = {total.x + part.x, total.y + part.y};
    }
    result.words[word] = Dtype::narrow(total);
  }
  return result;
}

__device__ __forceinline__ void send(const Params& p, u32 epoch, u32 offset, Pack pack) {
#pragma unroll
  for (u32& word : pack.words) word = word == kEmpty ? kNan : word;
#pragma unroll
  for (int step = 1; step < WORLD; ++step) {
    post(slot(p, epoch, RANK, (RANK + step) % WORLD) + offset, pack);
  }
}

template <class Dtype>
__device__ __forceinline__ void all_reduce(const Params& p) {
  constexpr u32 kStride = MAX_BLOCKS * THREADS * sizeof(Pack);
  const u32 thread = blockIdx.x * THREADS + threadIdx.x;
  const u32 first = thread * sizeof(Pack);
  const u32 lanes = __ballot_sync(~0u, first < p.nbytes);
  if (first >= p.nbytes) return;

  volatile Header* own = header(p, RANK);
  const u32 epoch = own->epochs[thread / 32];
  bool is_healthy = own->healthy == kEmpty;
  Pack packs[WORLD];
  packs[RANK] = load(p.input + first, p.nbytes - first);

  if (is_healthy) {
    send(p, epoch, first, packs[RANK]);
    for (u32 offset = first + kStride; offset < p.nbytes; offset += kStride) {
      send(p, epoch, offset, load(p.input + offset, p.nbytes - offset));
    }
  }
  __syncwarp(lanes);
  if (thread % 32 == 0) own->epochs[thread / 32] = epoch + 1;

  for (u32 offset = first; offset < p.nbytes; offset += kStride) {
    if (offset != first) packs[RANK] = load(p.input + offset, p.nbytes - offset);
    is_healthy = is_healthy && receive(p, epoch, offset, packs);
    store(p.output + offset, p.nbytes - offset, is_healthy ? sum<Dtype>(packs) : repeated(kNan));
#pragma unroll
    for (int peer = 0; peer < WORLD; ++peer) {
      if (peer != RANK) {
        *reinterpret_cast<Pack*>(slot(p, epoch, peer, RANK) + offset) = repeated(kEmpty);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) graphlife_one_shot_float32(const Params p) {
  all_reduce<Float32>(p);
}

extern "C" __global__ void __launch_bounds__(THREADS) graphlife_one_shot_float16(const Params p) {
  all_reduce<Float16>(p);
}

extern "C" __global__ void __launch_bounds__(THREADS) graphlife_one_shot_bfloat16(const Params p) {
  all_reduce<BFloat16>(p);
}
