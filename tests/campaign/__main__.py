"""Runs the fault campaign: ``python -m campaign``, from the tests' folder."""

import argparse
import collections
import sys

from campaign.run import conduct, sample
from campaign.trial import TIMEOUTS, every_fault


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=TIMEOUTS, default="cpu")
    parser.add_argument("--faults", type=int, help="how many to draw; default: all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a part of the faults' names")
    parser.add_argument("--jobs", type=int, default=6, help="how many trials run at once")
    options = parser.parse_args()
    faults = [fault for fault in every_fault(options.device) if options.only in str(fault)]
    faults = sample(faults, options.faults or len(faults), options.seed)

    tally = collections.defaultdict(collections.Counter)
    for result in conduct(faults, options.device, options.jobs):
        counts = tally[result.fault.kind]
        counts.update(faults=1, failed=bool(result.violations), in_doubt=result.is_in_doubt)
        counts["longest wait"] = max(counts["longest wait"], round(result.longest_wait, 2))
        for violation in result.violations:
            print(f"{result.fault}: {violation} (logs: {result.folder})", flush=True)
    for kind, counts in sorted(tally.items()):
        print(f"{kind}: " + ", ".join(f"{name} {count:g}" for name, count in counts.items()))
    return int(not tally or any(counts["failed"] for counts in tally.values()))


if __name__ == "__main__":
    sys.exit(main())
