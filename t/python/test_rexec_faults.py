"""A fault in the handling of one command of ``flux exec`` ends that command alone."""

from types import SimpleNamespace

from flux_common.protocol.launcher import REPORTS, Finished, OutputEvents
from flux_common.protocol.wire import dumps, loads
from flux_modules.rexec.module import Rexec, _Command


def test_the_reports_of_other_commands_are_still_handled():
    orders = []
    rexec = Rexec.__new__(Rexec)
    rexec._launcher = SimpleNamespace(send=lambda body: orders.extend(loads(body)))
    victim, other = (_Command(serial, "true", None, False, False) for serial in (1, 2))
    rexec._by_serial = {1: victim, 2: other}
    rexec._on_reports(dumps([*map(REPORTS.pack, [OutputEvents(1, b"not JSON"), Finished(2, 0)])]))
    assert "cannot go on" in victim.outcome["error"] and other.outcome == {"status": 0}
    assert orders == [["Terminate", 1, 9]] and not rexec._by_serial
