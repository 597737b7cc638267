"""``flux run`` on a real terminal."""

from functools import partial

import pytest
from pseudo_terminal import PROMPT


@pytest.fixture
def run(instance, on_terminal):
    return partial(on_terminal, "flux", "run", FLUX_URI=instance.uri())


def test_an_interactive_shell_has_our_keys_and_our_size_and_leaves_our_modes(run):
    terminal = run("-N2", "-o", "pty.interactive", "-o", "exit-timeout=none", "sh")
    terminal.expect(PROMPT)
    terminal.type("stty size\n")
    terminal.expect("31 101")
    terminal.resize(40, 120)
    terminal.type("until [ \"$(stty size)\" = '40 120' ]; do :; done; echo re$()sized\n")
    terminal.expect("resized")
    terminal.type("sh -c 'echo a$()sleep; exec sleep 600'\n")
    terminal.expect("asleep")
    terminal.type("\x03")
    terminal.expect(PROMPT)
    terminal.type("sleep 600 & exit 7\n")
    assert terminal.exit_code() == 7
    assert terminal.modes() == terminal.first_modes


def test_two_interrupts_cancel_a_job(run):
    terminal = run("sh", "-c", "echo begun; exec sleep 600")
    terminal.expect("begun")
    terminal.type("\x03")
    terminal.expect("one more ctrl-C")
    terminal.type("\x03")
    terminal.expect("interrupted by ctrl-C")
    assert terminal.exit_code() == 143


def test_an_interrupt_and_a_stop_leave_the_job_running(run, instance):
    terminal = run("sh", "-c", "echo begun; exec sleep 600")
    terminal.expect("begun")
    terminal.type("\x03")
    terminal.expect("one more ctrl-C")
    terminal.type("\x1a")
    assert terminal.exit_code() == 0
    jobid = instance.flux("job", "last")
    assert instance.flux("jobs", "-no", "{state}", jobid) == "RUN"
    instance.flux("cancel", jobid)
