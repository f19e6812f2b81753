"""Compares contenders within one run."""

import statistics


def paired(contenders, rounds, *, rehearse=True):
    """Median seconds of each contender. They take turns, so that drift hits all alike."""
    seconds = {name: [] for name in contenders}
    for number in range(rounds + rehearse):
        for name in list(contenders)[:: 1 if number % 2 else -1]:
            seconds[name].append(contenders[name]())
    return {name: statistics.median(values[rehearse:]) for name, values in seconds.items()}
