"""Whether the load that a vote puts on the store grows with the number of ranks."""

import logging

from tests.support.store_load import measure


def load():
    logging.getLogger("graphlife").setLevel(logging.CRITICAL)
    smallest = None
    for world_size in (4, 32, 256):
        found = measure(world_size, 1000)
        smallest = smallest or found
        yield (
            f"store, {world_size} ranks, 1000 transactions: {found.mean:.2f} operations per rank "
            f"and vote, at most {found.most}; rank 0 also polls {found.polls:.1f} times; at most "
            f"{found.most_keys} keys, {found.keys_left} left; {found.seconds * 1e3:.1f} ms each "
            "(target: no growth with the ranks, no keys left)",
            found.mean <= smallest.mean and found.most <= 10 and not found.keys_left,
        )
