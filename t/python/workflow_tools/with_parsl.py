"""Parsl starts an instance of its own, and runs each call as a job in it."""

import parsl
from parsl.executors import FluxExecutor


@parsl.python_app
def double(number):
    import os

    return 2 * number, "FLUX_JOB_ID" in os.environ


with parsl.load(parsl.Config(executors=[FluxExecutor()])):
    print(double(21).result())
