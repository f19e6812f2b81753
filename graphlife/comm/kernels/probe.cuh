// Tests a transport with the instructions that the collectives use. The driver's own copies would
// prove nothing, since it may take them another way. One warp, which waits for nobody.
#pragma once
#include "call.cuh"

INLINE Pack* probed(const Link& link, u32 sender, u32 receiver) {
  return reinterpret_cast<Pack*>(link.regions[receiver]) + sender;
}

INLINE u32 token(u32 sender, u32 receiver) { return TOKEN + sender * MAX_RANKS + receiver; }

INLINE bool holds_token(const Link& link, u32 sender, u32 receiver) {
  const Pack found = poll(probed(link, sender, receiver));
  bool is_right = true;
  UNROLLED for (u32 word : found.words) is_right &= word == token(sender, receiver);
  return is_right;
}

extern "C" __global__ void graphlife_probe_write(const __grid_constant__ Link link) {
  const u32 peer = threadIdx.x;
  if (peer < WORLD) post(probed(link, RANK, peer), repeated(token(RANK, peer)));
}

// Leaves a bit for each rank whose write has not come here, or from which ours cannot be read back.
extern "C" __global__ void graphlife_probe_read(const __grid_constant__ Link link) {
  const u32 peer = threadIdx.x;
  const bool is_lost =
      peer < WORLD && !(holds_token(link, peer, RANK) && holds_token(link, RANK, peer));
  const u32 lost = __ballot_sync(~0u, is_lost);
  if (peer == 0) post(&link.mailbox[0], lost);
}
