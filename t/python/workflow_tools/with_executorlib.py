"""executorlib runs its workers as jobs of the instance that it is started in."""

import os

from executorlib import FluxJobExecutor


def double(number):
    return 2 * number, "FLUX_JOB_ID" in os.environ


with FluxJobExecutor() as executor:
    print(executor.submit(double, 21).result())
