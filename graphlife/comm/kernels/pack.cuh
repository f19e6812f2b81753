// A pack is 16 bytes of a tensor, moved by one vector access. This loads, stores and sums packs.
#pragma once

using u32 = unsigned int;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define UNLIKELY(condition) __builtin_expect(bool(condition), 0)
#define UNROLLED _Pragma("unroll")

constexpr u32 kNan = 0x7FFF7FFFu;  // in fp32, in both 16-bit types and in both 8-bit ones

struct alignas(16) Pack {
  u32 words[4];
};

template <class T = Pack>
INLINE T splat(u32 word) {
  if constexpr (sizeof(T) == sizeof(word)) {
    return word;
  } else {
    return {{word, word, word, word}};
  }
}

INLINE u32 max_word(u32 word) { return word; }

INLINE u32 max_word(const Pack& pack) {
  return max(max(pack.words[0], pack.words[1]), max(pack.words[2], pack.words[3]));
}

// Loads are in assembly, so that the compiler neither delays one until it knows that it is needed,
// nor branches around it, nor moves it ahead of the wait for the previous kernel.
#define DEFINE_LOAD(name, instruction)                                                       \
  INLINE void name##_if(bool is_wanted, const Pack* at, Pack& into) {                        \
    u32(&w)[4] = into.words;                                                                 \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;"                                     \
                 "  @p " instruction ".v4.u32 {%0, %1, %2, %3}, [%4]; }"                     \
                 : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])                            \
                 : "l"(at), "r"(u32(is_wanted)) : "memory");                                 \
  }                                                                                          \
  INLINE void name##_if(bool is_wanted, const u32* at, u32& into) {                          \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p " instruction ".u32 %0, [%1]; }"  \
                 : "+r"(into) : "l"(at), "r"(u32(is_wanted)) : "memory");                    \
  }                                                                                          \
  template <class T>                                                                         \
  INLINE T name(const T* at) {                                                               \
    T value = {};                                                                            \
    name##_if(true, at, value);                                                              \
    return value;                                                                            \
  }

DEFINE_LOAD(load, "ld.relaxed.cta.global")  // cached, but not moved by the assembler either
DEFINE_LOAD(poll, "ld.volatile.global")  // sees what other GPUs write

// Without a branch around a store, its address is worked out while its condition is still loading.
INLINE void store_if(bool is_wanted, Pack* at, const Pack& pack) {
  const u32(&w)[4] = pack.words;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;"
               "  @p st.volatile.global.v4.u32 [%4], {%0, %1, %2, %3}; }"
               :: "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(at), "r"(u32(is_wanted))
               : "memory");
}

INLINE void store_if(bool is_wanted, u32* at, u32 word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.volatile.global.u32 [%1], %0; }"
               :: "r"(word), "l"(at), "r"(u32(is_wanted)) : "memory");
}

INLINE void store(Pack* at, const Pack& pack) { store_if(true, at, pack); }
INLINE void store(u32* at, u32 word) { store_if(true, at, word); }

// Adds to a counter of this GPU. Nothing waits for `before` until it is used.
INLINE void fetch_add_if(bool is_wanted, u64* at, u64 step, u64& before) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p atom.global.add.u64 %0, [%1], %2; }"
               : "+l"(before) : "l"(at), "l"(step), "r"(u32(is_wanted)) : "memory");
}

INLINE void add(u32* at, u32 step) {
  asm volatile("red.global.add.u32 [%0], %1;" :: "l"(at), "r"(step) : "memory");
}

// Makes the compiler work out an address once and here, not again at each use.
template <class T>
INLINE T computed_now(T address) {
  asm volatile("" : "+l"(address));
  return address;
}

// A word holds kPerWord numbers. `widen` gives them in fp32, and `narrow` rounds them back.
struct Float32 {
  static constexpr int kPerWord = 1;
  static INLINE float2 widen(u32 word) { return {__uint_as_float(word), 0.0f}; }
  static INLINE u32 narrow(float2 pair) { return __float_as_uint(pair.x); }
};

struct Float16 {
  static constexpr int kPerWord = 2;
  static INLINE float2 widen(u32 word) {
    float2 pair;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(pair.x), "=f"(pair.y) : "r"(word));
    return pair;
  }
  static INLINE u32 narrow(float2 pair) {
    u32 word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair.y), "f"(pair.x));
    return word;
  }
};

struct BFloat16 {
  static constexpr int kPerWord = 2;
  static INLINE float2 widen(u32 word) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000u)};
  }
  static INLINE u32 narrow(float2 pair) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair.y), "f"(pair.x));
    return word;
  }
};

// Adds in fp32 and in the order given, so that all ranks get the same bits.
template <class Dtype, int kCount>
INLINE Pack sum(const Pack (&packs)[kCount]) {
  Pack result;
  UNROLLED for (int word = 0; word < 4; ++word) {
    float2 total = Dtype::widen(packs[0].words[word]);
    UNROLLED for (int n = 1; n < kCount; ++n) {
      const float2 part = Dtype::widen(packs[n].words[word]);
      total = {total.x + part.x, total.y + part.y};
    }
    result.words[word] = Dtype::narrow(total);
  }
  return result;
}
