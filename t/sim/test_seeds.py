"""A quick set of seeds. `make simulate` runs ten thousand."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
from simulator.served import scenario_of

SEEDS_PER_TEST = 25


@pytest.mark.parametrize("first", range(0, 200, SEEDS_PER_TEST))
def test_the_invariants_hold(first):
    for seed in range(first, first + SEEDS_PER_TEST):
        print(f"python t/sim/run.py --replay {seed}")
        scenario = scenario_of(seed)
        scenario.run(type(scenario).random_plot)


def test_a_seed_replays_exactly_whatever_ran_before_it_and_however_python_hashes():
    def digests(seeds, hash_seed):
        code = f"import run; print({{seed: run.play(seed)[0].world.digest for seed in {seeds}}})"
        environment = {**os.environ, "PYTHONHASHSEED": str(hash_seed)}
        command = [sys.executable, "-c", code]
        output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parent)
        return ast.literal_eval(output.decode())

    forwards = digests(list(range(20)), 1)
    assert forwards == digests(list(reversed(range(20))), 2)
    assert len(set(forwards.values())) == 20
