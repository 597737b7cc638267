"""A job's temporary directory is its own, its ids are spelt its way, and PYTHON* is only for it."""

import os
import sys
from pathlib import Path

import pytest
from shell_jobs import Jobs
from waiting import until

from flux_launcher.system.tmpdirs import ReusedTmpdirs

UTF8 = ["env", "-u", "FLUX_F58_FORCE_ASCII", "LC_ALL=C.UTF-8"]


@pytest.fixture
def jobs(start):
    made = Jobs(start())
    with made.handle:
        yield made


def test_an_untouched_directory_is_used_again(tmp_path):
    tmpdirs = ReusedTmpdirs(str(tmp_path))
    tmpdirs.make(first := f"{tmp_path}/a")
    held = os.open(first, os.O_PATH)
    assert tmpdirs.put_away(first)
    tmpdirs.make(second := f"{tmp_path}/b")
    assert os.path.samestat(os.fstat(held), os.stat(second))
    os.close(held)


@pytest.mark.parametrize(
    "use",
    [
        lambda path: (path / ".file").touch(),
        lambda path: (path / "directory").mkdir(),
        lambda path: path.chmod(0o777),
        lambda path: os.setxattr(path, "user.note", b"x"),
    ],
)
def test_a_used_directory_is_not_though_its_times_are_restored(tmp_path, use):
    tmpdirs = ReusedTmpdirs(str(tmp_path))
    tmpdirs.make(str(path := tmp_path / "a"))
    before = path.stat()
    try:
        use(path)
    except OSError as error:
        pytest.skip(f"this file system cannot do that: {error}")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not tmpdirs.put_away(str(path))


@pytest.mark.parametrize("hold", ["cd $FLUX_JOB_TMPDIR", "exec 5<$FLUX_JOB_TMPDIR"])
def test_a_daemon_of_an_earlier_job_does_not_hold_the_directory(jobs, tmp_path, hold):
    assert jobs.one_succeeds()
    os.mkfifo(tmp_path / "up")
    daemon = f"setsid sh -c 'echo $$ >{tmp_path}/up; exec sleep 600' >/dev/null 2>&1"
    script = f"({hold}; exec {daemon}) & read pid <up; echo $pid >daemon"
    jobs.wait(jobs.submit(script), "clean")
    pid = (tmp_path / "daemon").read_text().strip()
    held = os.readlink(f"/proc/{pid}/{'cwd' if 'cd' in hold else 'fd/5'}")
    assert "jobtmp" in held and held.endswith(" (deleted)")


@pytest.mark.parametrize(
    "script",
    ["mkdir -p $T/" + "d/" * 1500, "rmdir $T; mkfifo $T", "rmdir $T; ln -s $PWD $T"],
    ids=["deep", "fifo", "link"],
)
def test_whatever_a_job_makes_of_its_directory_is_removed(jobs, tmp_path, script):
    (tmp_path / "precious").touch()
    jobid = jobs.submit(f"T=$FLUX_JOB_TMPDIR; {script}")
    assert jobs.wait(jobid, "finish")["status"] == 0
    until(lambda: not list(Path(jobs.handle.attr_get("rundir")).glob("jobtmp-*")))
    assert (tmp_path / "precious").exists()


@pytest.mark.parametrize("instance_locale", ["C", "C.UTF-8"])
def test_ids_are_spelt_as_they_were_printed(start, monkeypatch, tmp_path, instance_locale):
    monkeypatch.setenv("LC_ALL", instance_locale)
    instance = start()
    submit = ["flux", "submit", "--wait", "--output=o.{{id}}"]
    show = ["sh", "-c", "echo $FLUX_JOB_ID $FLUX_JOB_ID_PATH {{id.f58}}"]
    for setting, prefix in [("A=1", "ƒ"), ("FLUX_F58_FORCE_ASCII=1", "f"), ("LC_ALL=C", "f")]:
        name = instance.run(*UTF8, setting, *submit, *show).stdout.strip()
        assert name.startswith(prefix)
        assert (tmp_path / f"o.{name}").read_text() == f"{name} /{name} {name}\n"


def test_the_ids_of_enclosing_jobs_are_spelt_so_too(start):
    inner = ["env", "FLUX_F58_FORCE_ASCII=1", "flux", "run", "printenv"]
    names = ["FLUX_JOB_ID_PATH", "FLUX_ENCLOSING_ID"]
    path, outer = start().run(*UTF8, "flux", "alloc", "-n1", *inner, *names).stdout.split()
    assert path.isascii() and path.startswith(f"/{outer}/f")


def test_python_variables_reach_tasks_and_modules_but_not_the_launcher(
    start, monkeypatch, tmp_path
):
    for name in ("ctypes", "socket", "sitecustomize", "flux_modules", "flux_cmd"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong one')")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "users_own.py").write_text("")
    (tmp_path / "mod").mkdir()
    (tmp_path / "mod" / "mine.py").write_text("import users_own\ndef mod_main(h): h.reactor_run()")
    variables = {
        "PYTHONPATH": f"{tmp_path}:{tmp_path}/lib",
        "PYTHONHOME": "/nowhere",
        "PYTHONINSPECT": "1",
        "PYTHONWARNINGS": "error",
    }
    # They are set as the broker makes its first helper, so that this tests the helpers alone.
    (tmp_path / "bin").mkdir()
    (command := tmp_path / "bin" / "flux").write_text(
        f"#!{sys.executable}\nimport os, sys, flux_cmd.main, flux_broker.system.machine as m\n"
        "usual = m.python_command\n"
        f"m.python_command = lambda code: os.environ.update({variables}) or usual(code)\n"
        "sys.exit(flux_cmd.main.main())\n"
    )
    command.chmod(0o700)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(command.parent), prepend=":")
        instance = start()
    instance.flux("module", "load", "./mod/mine.py")
    instance.flux("archive", "create", "-C", "lib", "users_own.py")
    settings = [f"--env={name}={value}" for name, value in variables.items()]
    script = "ls $FLUX_JOB_TMPDIR; printenv PYTHONHOME"
    shown = instance.flux("run", "-ostage-in", *settings, "sh", "-c", script)
    assert shown.split() == ["users_own.py", "/nowhere"]
