import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
PRINTED = {
    "function_map.py": ["1229 primes"],
    "sliding_window.py": ["100 of 100 jobs succeeded"],
    "executor_callbacks.py": [
        *(f"job {number}: {event}" for number in range(3) for event in ("start", "finish")),
        "exit codes: [0, 1, 2]",
    ],
    "with_asyncio.py": [
        *(f"{number} squared is {number**2}" for number in (2, 3, 4)),
        str(["COMPLETED"] * 3),
    ],
    "resume_watch.py": [f"step {number}" for number in (1, 2, 3, 4)],
}


@pytest.mark.parametrize(
    "name", sorted(path.name for path in EXAMPLES.glob("*.py") if path.name != "tickets.py")
)
def test_program(instance, name):
    result = instance.run(sys.executable, EXAMPLES / name)
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(result.stdout.splitlines()) == sorted(PRINTED[name])


def test_module(instance, handle):
    instance.flux("module", "load", EXAMPLES / "tickets.py", 100)
    with instance.connect(3) as far:
        assert [h.rpc("tickets.take").get()["number"] for h in (handle, far)] == [100, 101]
    handle.rpc("event.publish", {"topic": "tickets.reset"}).get()
    assert handle.rpc("tickets.take").get()["number"] == 100
    instance.flux("module", "remove", "tickets")
