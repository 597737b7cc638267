"""A start that hangs and is cancelled leaves alone the results of the job that replaces it."""

import fcntl
import os
import signal
from pathlib import Path

from shell_jobs import Jobs
from waiting import until


def test_it_opens_no_further_file(start, tmp_path):
    jobs = Jobs(start())
    os.mkfifo(fifo := tmp_path / "stuck")
    jobid = jobs.submit("true", stdout=fifo, stderr=tmp_path / "errors")
    jobs.why(jobid, f"opening the output file {fifo}")
    jobs.cancel(jobid)
    assert fifo.read_bytes() == b""  # It ends when the launch has closed its files.
    assert not (tmp_path / "errors").exists()


def test_the_file_that_it_was_opening_is_not_emptied(start, tmp_path):
    jobs = Jobs(start())
    (result := tmp_path / "result").write_text("42\n")
    with result.open() as leased:
        # Whoever else opens the file now waits, and the signal that tells us so is harmless.
        fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        jobid = jobs.submit("true", stdout=result)
        jobs.why(jobid, f"opening the output file {result}")
        (tmpdir,) = Path(jobs.handle.attr_get("rundir")).glob("jobtmp-*")
        jobs.cancel(jobid)
    until(lambda: not tmpdir.exists())
    assert result.read_text() == "42\n"


def test_an_output_file_that_stays_empty_is_as_new_as_its_job(instance, tmp_path):
    (output := tmp_path / "empty").touch()
    os.utime(output, (1, 1))
    instance.flux("run", f"--output={output}", "true")
    assert output.stat().st_mtime > 1
