"""Runs the fault campaign: ``python -m tests.campaign``."""

import argparse
import sys

from tests.campaign.run import conduct, sample
from tests.campaign.trial import TIMEOUTS, every_fault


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

    results = conduct(faults, options.device, options.jobs)
    return int(not results or any(result.violations for result in results))


if __name__ == "__main__":
    sys.exit(main())
