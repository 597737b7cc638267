"""Waiting for what no event tells of."""

import time

import psutil
from instance import TIMEOUT


def until(condition, seconds=TIMEOUT):
    """Returns the first true result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def is_gone(process):
    """It is not our child, so it may stay a zombie."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_ends(*processes):
    until(lambda: all(map(is_gone, processes)))
