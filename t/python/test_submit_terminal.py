"""What the submitting commands do on a real terminal."""

import os
from functools import partial

import pytest
from pseudo_terminal import PROMPT

import flux.job


@pytest.fixture
def terminal(instance, on_terminal):
    return partial(on_terminal, FLUX_URI=instance.uri())


def test_alloc_gives_an_interactive_shell(terminal):
    shell = terminal("flux", "alloc", "-N2")
    shell.expect(PROMPT)
    shell.type("echo level $(flux getattr instance-level) size $(flux getattr size) $(stty size)\n")
    shell.expect(f"(?s)level 1 size 2 31 101.*{PROMPT}")
    shell.type("sh -c 'echo $((6 * 7)); exec sleep 300'\n")
    shell.expect("42")
    shell.type("\x03")
    shell.expect(PROMPT)
    shell.resize(30, 100)
    shell.type("until stty size | grep ^30; do :; done; flux run -N2 echo $((7 * 8)); exit 3\n")
    shell.expect(r"(?s)30 100.*56.*56")
    assert shell.exit_code() == 3
    assert shell.modes() == shell.first_modes


def test_redirected_output_of_alloc_is_left_as_it_is(terminal, tmp_path):
    assert terminal("sh", "-c", "flux alloc -n1 echo plain >out").exit_code() == 0
    assert (tmp_path / "out").read_bytes() == b"plain\n"


def test_interrupting_alloc_in_the_background_cancels_its_job(terminal, handle):
    waiting = terminal("flux", "alloc", "--bg", "-v", "-n1", "--urgency=hold")
    jobid = flux.job.JobID(waiting.expect(r"jobid: (\S+)\r")[1].decode())
    waiting.type("\x03")
    assert waiting.exit_code() == 130
    assert flux.job.result(handle, jobid).result == "CANCELED"


def test_progress_shows_counts_rate_and_time_left(terminal, tmp_path):
    os.mkfifo(tmp_path / "gate")
    script = "test {cc} = 2 && cat gate; exit $(({cc} == 3))"
    bar = terminal("flux", "submit", "--cc=1-4", "--watch", "--progress", "sh", "-c", script)
    bar.expect(r"PD:0 R:1 CD:2 F:1 [^\r]* 75\.0% +[\d.]+ job/s \d:\d\d:\d\d left")
    (tmp_path / "gate").write_text("output\n")
    bar.expect(r"\r\x1b\[Koutput\r\n")
    bar.expect(r"PD:0 R:0 CD:3 F:1 [^\r]*100\.0%")
    assert bar.exit_code() == 1


def test_progress_without_waiting_counts_submissions(terminal):
    bar = terminal("flux", "bulksubmit", "--progress", "--jps", "true", ":::", "a", "b")
    bar.expect(r"Submitted 2 [^\r]*100\.0%")
