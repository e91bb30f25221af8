"""Run many histories, or replay one: it prints the seed of each history that breaks a promise."""

import argparse
import gc
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter

CHUNK = 100


def run_chunk(seeds):
    from tests.simulation.world import Simulation

    with Simulation() as simulation:
        return [(seed, each.promise, str(each)) for seed in seeds for each in simulation.run(seed).checks.broken[:1]]


def main():
    parser = argparse.ArgumentParser("scripts/test simulation", description=__doc__)
    parser.add_argument("--histories", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--replay", type=int, metavar="SEED", help="print everything that happens in one history")
    arguments, began = parser.parse_args(), time.monotonic()
    from tests.simulation.world import Simulation

    if arguments.replay is not None:
        with Simulation() as simulation:
            return len(simulation.run(arguments.replay, verbose=True).checks.broken)

    gc.freeze()  # or each full collection would go over all of Airflow
    seeds = range(arguments.first, arguments.first + arguments.histories)
    failures = Counter()
    with multiprocessing.get_context("fork").Pool(arguments.processes) as pool:
        for found in pool.imap(run_chunk, (seeds[n : n + CHUNK] for n in range(0, len(seeds), CHUNK))):
            for seed, promise, text in found:
                failures[promise] += 1
                print(f"{text}\n  Replay it: scripts/test simulation --replay {seed}", flush=True)
    print(f"{len(seeds)} histories in {time.monotonic() - began:.0f} s. Broken promises: {dict(failures) or 'none'}")
    return int(bool(failures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["AIRFLOW_HOME"] = home
        sys.exit(main())
