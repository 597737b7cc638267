"""Runs the simulator over a range of seeds, or replays one and tells its story.

python t/sim/run.py --seeds 10000 --jobs 2
python t/sim/run.py --replay 1234
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import time
import traceback

from simulator.served import is_served, scenario_of
from simulator.world import Violation


def play(seed):
    """The scenario once it has run, and what was wrong with it or None."""
    scenario = scenario_of(seed)
    try:
        scenario.run(type(scenario).random_plot)
    except Violation as violation:
        return scenario, str(violation)
    except Exception:
        return scenario, f"the scenario failed\n{traceback.format_exc()}"
    return scenario, None


def verdict(seed):
    began = time.process_time()
    return seed, play(seed)[1], time.process_time() - began


def replay(seed):
    scenario, problem = play(seed)
    print(*scenario.world.story, sep="\n")
    print(f"seed {seed}, digest {scenario.world.digest:08x}: {problem or 'all invariants hold'}")
    return bool(problem)


def sweep(seeds, jobs):
    failures, seconds = 0, 0.0
    with multiprocessing.Pool(jobs) as pool:
        for seed, problem, cost in pool.imap(verdict, seeds, chunksize=20):
            seconds += cost
            if problem:
                failures += 1
                print(f"seed {seed}: {problem.splitlines()[0][:150]}", flush=True)
    print(
        f"{len(seeds)} seeds, {failures} failed, {1000 * seconds / len(seeds):.0f} ms of CPU each"
    )
    return bool(failures)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=100, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many at a time")
    parser.add_argument("--replay", type=int, metavar="SEED", help="tell the story of one seed")
    parser.add_argument("--served", action="store_true", help="skip the seeds of flux start")
    args = parser.parse_args()
    if args.replay is not None:
        return replay(args.replay)
    if args.seeds < 1 or args.jobs < 1:
        parser.error("--seeds and --jobs must be at least 1")
    seeds = filter(is_served if args.served else lambda _: True, itertools.count(args.first))
    return sweep(list(itertools.islice(seeds, args.seeds)), args.jobs)


if __name__ == "__main__":
    sys.exit(main())
