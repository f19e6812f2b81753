// Added to the end of call.cuh, this gives kernels that take on trust that ranks make the same
// calls, one at a time: no ticket, no tags and no barrier. Each warp counts its own epochs, which
// is right only on a channel whose calls all have one grid. The fused norm needs a barrier, and is
// wrong here.
class UncheckedCall {
 public:
  const Comm& comm;
  u32 epoch;
  u64 recv_start;
  bool is_healthy = true;

  INLINE UncheckedCall(const Comm& comm, const Description&) : comm(comm) {
    wait_for_previous_kernel();
  }

  INLINE void begin() { recv_start = (epoch = *counter()) % 2 ? comm.recv_bytes : 0; }

  template <class Spoil>
  INLINE bool end(u32, Spoil) {
    __syncwarp();
    *counter() = epoch + 1;
    if (UNLIKELY(comm.is_in_host_memory())) asm volatile("fence.acq_rel.sys;" ::: "memory");
    return true;
  }

  static INLINE void let_next_kernel_start() { Call::let_next_kernel_start(); }

  template <class Attempt>
  INLINE void spin_until(Attempt attempt) {
    for (u32 polls = 0; attempt(); ++polls) {
      if (UNLIKELY(polls == 1u << 26)) __trap();  // after about half a minute
    }
  }

  template <class T>
  INLINE T wait_and_reset(T* at, u32) {
    T value = {};
    spin_until([&] { return max_word(value = poll(at)) == kSentinel; });
    *at = splat<T>(kSentinel);
    return value;
  }

 private:
  INLINE volatile unsigned char* counter() const {
    return reinterpret_cast<unsigned char*>(comm.local->tags) + blockIdx.x * 32 + threadIdx.x / 32;
  }
};

#define Call UncheckedCall
