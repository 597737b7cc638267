"""flux start and flux proxy on a terminal, where the keyboard signals a whole process group."""

import psutil
import pytest
from pseudo_terminal import PROMPT
from waiting import until


@pytest.mark.parametrize("options", [[], ["-s2"]])
def test_ctrl_c_in_the_shell_ends_only_its_command(on_terminal, options):
    terminal = on_terminal("flux", "start", *options)
    terminal.expect(PROMPT)
    terminal.type("sh -c 'echo $((6 * 7)); exec sleep 300'\n")
    terminal.expect("42")
    terminal.type("\x03")
    terminal.expect(PROMPT)
    terminal.type("flux run sh -c 'exit 9'; exit\n")
    assert terminal.exit_code() == 9


def test_ctrl_c_reaches_a_program_once_and_the_instance_lives_on(on_terminal):
    script = "trap 'n=$((n + 1))' INT; echo armed; read _; flux run -N2 true; exit $((n + $?))"
    terminal = on_terminal("flux", "start", "-s2", "sh", "-c", script)
    terminal.expect("armed")
    terminal.type("\x03\n")
    assert terminal.exit_code() == 1


@pytest.mark.parametrize("options", [[], ["-s2"]])
def test_closing_the_terminal_ends_the_instance(on_terminal, options, tmp_path_factory):
    rundir = tmp_path_factory.mktemp("r") / "run"
    terminal = on_terminal("flux", "start", f"--rundir={rundir}", *options)
    terminal.expect(PROMPT)
    assert terminal.hang_up() >= 0  # The shell's own, and not our death by SIGHUP.
    assert not rundir.exists()


def test_ctrl_z_stops_every_broker_and_fg_resumes_them(on_terminal):
    terminal = on_terminal("sh", "-i")
    terminal.expect(PROMPT)
    # Once rank 0 answers, it has finished starting its program.
    script = "echo $((14 * $(flux getattr size))); read _; flux run -N3 true"
    terminal.type(f"flux start -s3 sh -c '{script}'\n")
    terminal.expect("42")
    terminal.type("\x1a")
    terminal.expect(PROMPT)
    (start,) = psutil.Process(terminal.process.pid).children()
    assert len(start.children()) == 3
    # A signal takes effect when the process next runs.
    until(lambda: {broker.status() for broker in start.children()} == {psutil.STATUS_STOPPED})
    terminal.type("fg; exit\n\n")
    assert terminal.exit_code() == 0


def test_proxy_gives_a_shell_in_the_instance(on_terminal, start):
    terminal = on_terminal("flux", "proxy", start("-s3").uri())
    terminal.expect(PROMPT)
    terminal.type("exit $(flux getattr size)\n")
    assert terminal.exit_code() == 3
