// Tests a transport with the instructions that the collectives use. The driver's own copies would
// prove nothing, since it may take them another protocol. Each kernel is one warp, and never waits.
#pragma once
#include "call.cuh"

INLINE Pack* token_slot(const Comm& comm, u32 sender, u32 receiver) {
  return reinterpret_cast<Pack*>(comm.regions[receiver]) + sender;
}

INLINE u32 token(u32 sender, u32 receiver) { return PROBE_TOKEN + sender * MAX_RANKS + receiver; }

INLINE bool holds_token(const Comm& comm, u32 sender, u32 receiver) {
  const Pack found = poll(token_slot(comm, sender, receiver));
  bool is_right = true;
  UNROLLED for (u32 word : found.words) is_right &= word == token(sender, receiver);
  return is_right;
}

extern "C" __global__ void graphlife_probe_write(CONSTANT(Comm) comm) {
  const u32 peer = threadIdx.x;
  if (peer < WORLD) store(token_slot(comm, RANK, peer), splat(token(RANK, peer)));
}

// Sets a bit of the error word for each rank whose token is not here, or where ours is not.
extern "C" __global__ void graphlife_probe_read(CONSTANT(Comm) comm) {
  const u32 peer = threadIdx.x;
  const bool is_lost =
      peer < WORLD && !(holds_token(comm, peer, RANK) && holds_token(comm, RANK, peer));
  const u32 lost = __ballot_sync(~0u, is_lost);
  if (peer == 0) store(&comm.status->error, lost);
}
