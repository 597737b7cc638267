"""State that is not where the user thinks it is gets refused, and nothing is deleted."""

import errno
import os
import shutil
import signal
import subprocess
from itertools import product

import pytest

import flux.job
from flux import kvs
from flux_broker.services import attributes
from flux_modules.kvs.storage import claim
from flux_modules.kvs.storage.database import Database

# Stands in for a file system without locks, and for a quota on one directory.
FILE_SYSTEM = r"""
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define FCNTL(name) int name(int fd, int command, ...) { \
    va_list rest; va_start(rest, command); void *argument = va_arg(rest, void *); \
    if (getenv("NO_LOCKS") && command == F_SETLK) { errno = ENOSYS; return -1; } \
    return REAL(name)(fd, command, argument); }
FCNTL(fcntl) FCNTL(fcntl64)
static int over(int fd, off_t start, off_t size) {
    char link[32], path[4096] = "", *under = getenv("QUOTA_ON");
    struct stat status;
    sprintf(link, "/proc/self/fd/%d", fd);
    if (!under || readlink(link, path, 4095) < 0 || strncmp(path, under, strlen(under))) return 0;
    fstat(fd, &status);
    off_t used = start < 0 ? size : start + size - status.st_size;
    if (used <= 0) return 0;
    DIR *directory = opendir(under);
    for (struct dirent *entry; (entry = readdir(directory));)
        if (!fstatat(dirfd(directory), entry->d_name, &status, 0)) used += status.st_size;
    closedir(directory);
    return used > 24 << 20 ? errno = EDQUOT : 0;
}
ssize_t write(int fd, const void *data, size_t size) {
    return over(fd, -1, size) ? -1 : REAL(write)(fd, data, size); }
ssize_t pwrite64(int fd, const void *data, size_t size, off64_t start) {
    return over(fd, start, size) ? -1 : REAL(pwrite64)(fd, data, size, start); }
int posix_fallocate64(int fd, off64_t start, off64_t size) {
    return over(fd, start, size) ?: REAL(posix_fallocate64)(fd, start, size); }
"""


@pytest.fixture
def statedir(tmp_path):
    return tmp_path / "state"


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("a C compiler is needed")
    library = tmp_path_factory.mktemp("stand-in") / "file_system.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=FILE_SYSTEM, text=True, check=True)
    return str(library)


def run_instance(statedir, script, prefix=(), **variables):
    return subprocess.run(
        [*prefix, "flux", "start", f"-Sstatedir={statedir}", "sh", "-ec", script],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
    )


def files_of(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("name", ["statedir", "log-filename"])
@pytest.mark.parametrize("value", ["", " ", "~", "~/x", "~me/x", "$A", "/x/${A}/y", "x-$(date)"])
def test_a_path_that_is_empty_or_unexpanded_is_refused(name, value):
    with pytest.raises(OSError, match="no shell has expanded" if value.strip() else "is empty"):
        attributes.initial({name: value})


def test_a_path_may_really_have_such_characters(tmp_path):
    (tmp_path / "domain$user").mkdir()
    for value in (f"{tmp_path}/domain$user/new", "./~/x", "state~", "share$/x"):
        assert attributes.initial({"statedir": value})["statedir"] == value


@pytest.mark.parametrize(
    ("killed", "length"), [(True, None), *product([False, True], [0, 1, 4096, 50_000, -4096, -1])]
)
def test_a_database_that_is_cut_short_is_refused_untouched(tmp_path, statedir, killed, length):
    database = Database(str(tmp_path / "first"), temporary=False)
    database.insert("INSERT INTO environments", [("old", "x" * 100_000)])
    database.empty_log()
    database.insert("INSERT INTO namespaces (name)", [("new",)])
    if killed:
        shutil.copytree(tmp_path / "first", statedir)
    database.close()
    if not killed:
        shutil.copytree(tmp_path / "first", statedir)
    path = statedir / "kvs.sqlite"
    if length is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:length])
    before = files_of(statedir)
    with pytest.raises(OSError, match=r"is damaged \(it is (missing|empty|cut short)"):
        Database(str(statedir), temporary=False)
    assert files_of(statedir) == before


def test_the_log_of_a_garbled_database_is_left_alone(statedir):
    commits = "flux kvs put --sync a=$(printf %099999d 0); flux kvs put b=1"
    run_instance(statedir, f"{commits}; kill -9 $(flux getattr broker.pid)")
    with (statedir / "kvs.sqlite").open("r+b") as file:
        file.seek(-40960, os.SEEK_END)
        file.write(bytes(4096))
    before = files_of(statedir)
    assert "is damaged" in run_instance(statedir, "true").stderr
    assert before["kvs.sqlite-wal"] and files_of(statedir) == before


def test_nothing_is_acknowledged_while_the_files_are_not_in_place(start, tmp_path, statedir):
    def put(value):
        transaction = kvs.KVSTxn(handle)
        transaction.put("a", value)
        transaction.commit_async().get()

    def assert_refused():
        spec = flux.job.JobspecV1.from_command(["true"])
        for attempt in (lambda: put(0), lambda: flux.job.submit(handle, spec)):
            with pytest.raises(OSError, match="was removed, renamed or replaced"):
                attempt()

    instance, away = start(f"-Sstatedir={statedir}"), tmp_path / "away"
    with instance.connect() as handle:
        statedir.rename(away)
        assert_refused()
        away.rename(statedir)
        put(1)
        (statedir / "kvs.sqlite-wal").rename(away)
        assert_refused()
        away.rename(statedir / "kvs.sqlite-wal")
        put(2)
        shutil.copytree(statedir, away)
        shutil.rmtree(statedir)
        away.rename(statedir)
        assert_refused()
    instance.stop()
    assert run_instance(statedir, "flux kvs get a; flux jobs -an").stdout == "2\n"


@pytest.mark.parametrize("loss", ["rm -r $dir", "rm $dir/*", "mv $dir $dir.old"])
def test_the_kvs_is_not_loaded_again_once_its_file_is_gone(statedir, loss):
    script = f"""
        flux kvs put a=1; flux module reload kvs; flux kvs get a
        dir=$(flux getattr statedir); {loss}
        flux module reload kvs 2>&1 || flux module load kvs 2>&1 || echo refused"""
    value, *errors, verdict = run_instance(statedir, script).stdout.splitlines()
    assert (value, len(errors), verdict) == ("1", 2, "refused")
    assert all("kvs.sqlite was removed or renamed while the instance ran" in e for e in errors)
    assert statedir.exists() == ("*" in loss) and not list(statedir.glob("*"))


def test_a_file_system_without_locks_is_named(statedir, stand_in):
    result = run_instance(statedir, "echo ran", LD_PRELOAD=stand_in, NO_LOCKS="1")
    assert (result.returncode, result.stdout) == (1, "")
    assert "has no file locks" in result.stderr and not files_of(statedir)


def test_another_host_is_kept_out_until_the_first_instance_is_killed(start, statedir):
    elsewhere = ("unshare", "-ru", "sh", "-c", 'hostname other.example && exec "$@"', "-")
    if subprocess.run([*elsewhere, "true"], capture_output=True).returncode:
        pytest.skip("namespaces are needed")
    first = start(f"-Sstatedir={statedir}")
    first.flux("kvs", "put", "a=1")
    leader = first.broker_pid(0)
    # SQLite's lock would not know the process.
    refused = run_instance(statedir, "true", elsewhere)
    assert f"another instance, process {leader} on {os.uname().nodename}" in refused.stderr
    os.kill(leader, signal.SIGKILL)
    first.stop()
    assert run_instance(statedir, "flux kvs get a", elsewhere).stdout == "1\n"
    assert list(files_of(statedir)) == ["kvs.sqlite"]


def test_an_instance_that_was_taken_for_dead_writes_no_more(statedir, monkeypatch):
    database = Database(str(statedir), temporary=False)
    database.check_in_place()
    next(statedir.glob("in-use.*")).unlink()
    monkeypatch.setattr(claim, "_SILENCE_SECONDS", 0)
    with pytest.raises(OSError, match="no longer holds") as refusal:
        database.check_in_place()
    before = files_of(statedir)
    database.close()
    assert refusal.value.errno == errno.ESTALE and files_of(statedir) == before


def test_a_quota_is_a_full_disk(statedir, stand_in):
    script = """
        noisy=$(flux submit yes)
        until flux job why $noisy | grep -q 'dropped: .* is full (your quota'; do sleep .1; done
        flux run true; flux cancel $noisy; flux job wait-event -q $noisy clean
        flux job purge --force $noisy >&2; flux kvs put a=1; flux run echo room"""
    result = run_instance(statedir, script, LD_PRELOAD=stand_in, QUOTA_ON=str(statedir))
    assert (result.returncode, result.stdout) == (0, "room\n"), result.stderr
