"""What commands show of stored text: ids as the user spells them, and no control characters."""

import shlex

import pytest

from flux.job import JobID

ODD = "a\x1b[2J\x9b"
SHOWN = r"a\x1b[2J\x9b"
UTF8 = ["env", "-u", "FLUX_F58_FORCE_ASCII", "LC_ALL=C.UTF-8"]


def on_a_terminal(instance, command):
    return instance.run(*UTF8, "script", "-qec", command, "/dev/null").stdout


@pytest.fixture(scope="module")
def stored(instance):
    """The id of a held job. It, and much else, has odd text."""
    jobid = instance.flux("submit", "--urgency=0", f"--job-name={ODD}", "true")
    instance.flux("job", "memo", jobid, f"note={ODD}", f"uri=local:///{ODD}")
    instance.flux("kvs", "put", f"odd.value={ODD}", "lines=a\n\tb")
    instance.flux("kvs", "link", ODD, "link")
    instance.flux("kvs", "namespace", "create", ODD)
    instance.flux("setattr", "odd", ODD)
    instance.flux("logger", ODD)
    instance.flux("resource", "drain", "3", ODD)
    (instance.directory / "odd.toml").write_text('a = "a\\u001b[2J\\u009b"\n')
    (instance.directory / f"{ODD}.py").write_text("def mod_main(handle): handle.reactor_run()\n")
    instance.flux("module", "load", "--name=odd", f"{ODD}.py")
    instance.flux("archive", "create", f"{ODD}.py")
    return jobid


@pytest.mark.parametrize(
    "command",
    [
        "kvs get odd.value",
        "kvs dir -w0 odd",
        "kvs readlink link",
        "kvs namespace list",
        "getattr odd",
        "lsattr -v",
        "config get -c odd.toml a",
        "module list -l",
        "archive list",
        "dmesg --color=never",
        "resource drain -o {reason}",
        "jobs --color=never -o {name}{user.note}",
        "pstree -a",
    ],
)
def test_a_terminal_gets_escapes(instance, stored, command):
    shown = on_a_terminal(instance, f"flux {command}")
    assert SHOWN in shown and not {"\x1b", "\x9b"} & set(shown)


@pytest.mark.parametrize("command", ["kvs get odd.value", "kvs readlink link", "getattr odd"])
def test_a_pipe_gets_the_exact_value(instance, stored, command):
    assert instance.flux(*command.split()) == ODD


def test_a_terminal_gets_lines_and_tabs_and_what_is_asked_for_raw(instance, stored):
    assert on_a_terminal(instance, "flux kvs get lines") == "a\n\tb\n"
    assert on_a_terminal(instance, "flux kvs get --raw odd.value") == ODD


def test_the_records_of_a_job_are_escaped_on_a_terminal(instance):
    jobid = instance.flux("submit", "--wait", "flux", "kvs", "put", f"odd={ODD}")
    assert on_a_terminal(instance, f"flux job info {jobid} guest.odd") == SHOWN


@pytest.fixture(scope="module")
def jobs(instance):
    """A parent that is held, one that was canceled, and a dependent of each."""
    ids = {name: instance.flux("submit", "--urgency=0", "true") for name in ("held", "canceled")}
    for child, parent in ("waiting", "held"), ("failed", "canceled"):
        ids[child] = instance.flux("submit", f"--dependency=afterok:{ids[parent]}", "true")
    instance.flux("cancel", ids["canceled"])
    instance.flux("job", "wait-event", ids["failed"], "clean")
    return {name: JobID(text) for name, text in ids.items()}


@pytest.mark.parametrize(
    ("command", "mentioned"),
    [
        ("jobs", "held"),
        ("jobs -o deps {waiting}", "held"),
        ("jobs --json", "held"),
        ("jobs --json {waiting}", "held"),
        ("job list", "held"),
        ("job list-ids {waiting}", "held"),
        ("job eventlog {waiting}", "held"),
        ("job eventlog -f json {waiting}", "held"),
        ("job why {waiting}", "held"),
        ("job eventlog {failed}", "canceled"),
        ("job purge {held}", "held"),
        ("submit --dependency=afterok:{canceled} true", "canceled"),
    ],
)
def test_ids_that_a_broker_wrote_are_spelt_as_asked(instance, jobs, command, mentioned):
    words = shlex.split(command.format(**{name: jobid.dec for name, jobid in jobs.items()}))
    for variable in "FLUX_F58_FORCE_ASCII=1", "LC_ALL=C":
        result = instance.run(*UTF8, variable, "flux", *words)
        shown = result.stdout + result.stderr
        assert jobs[mentioned].f58plain in shown and "ƒ" not in shown and "\\u0192" not in shown


def test_only_ids_are_respelt(instance):
    jobid = instance.flux("submit", "--urgency=0", "--job-name=ƒunction", "true")
    listing = ["FLUX_F58_FORCE_ASCII=1", "flux", "jobs", "-no", "{name}", jobid]
    assert instance.run(*UTF8, *listing).stdout == "ƒunction\n"


@pytest.mark.parametrize("started_with", ["LC_ALL=C.UTF-8", "LC_ALL=C"])
def test_the_id_of_an_instance_is_spelt_for_its_reader(instance, started_with):
    script = "for LC_ALL in C C.UTF-8; do export LC_ALL; flux getattr jobid-path; done"
    result = instance.run(*UTF8, started_with, "flux", "alloc", "-n1", "sh", "-c", script)
    plain, fancy = result.stdout.split()
    assert plain.startswith("/f") and fancy == f"/ƒ{plain[2:]}"
