"""Real workflow tools, as PyPI has them, run a job."""

import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("workflow_tools")


@pytest.mark.parametrize(
    ("tool", "printed"),
    [("parsl", "(42, True)"), ("executorlib", "(42, True)"), ("psij", "COMPLETED 42 CANCELED")],
)
def test_tool(instance, tool, printed):
    result = instance.run(sys.executable, PROGRAMS / f"with_{tool}.py", timeout=110)
    assert (result.returncode, result.stdout.strip()) == (0, printed), result.stderr
