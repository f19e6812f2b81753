// The two kernels around a call that moves nothing through its channel: one with no elements, or
// one that the process group runs.
#pragma once
#include "call.cuh"

// Breaks the channel unless every rank makes this call. It is one warp.
KERNEL(compare)(CONSTANT(Comm) comm, CONSTANT(Description) description) {
  Call call(comm, description);
  call.begin();
  call.end(0, [](u32) {});
}

// On a broken channel, sets every bit of a result, which is NaN in each floating-point type.
KERNEL(spoil)(CONSTANT(Comm) comm, unsigned char* result, u64 nbytes) {
  wait_for_previous_kernel();
  if (__syncthreads_and(poll(&comm.local->failure) == kSentinel)) return;  // all bytes, or none
  for (u64 n = threadIdx.x; n < nbytes; n += blockDim.x) result[n] = 0xFF;
}
