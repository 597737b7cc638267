"""PYTHON* variables are for jobs: they reach them unchanged, and never break flux."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

FLUX = shutil.which("flux")
SETTINGS = {
    "PYTHONHOME": "/nowhere",
    "PYTHONPLATLIBDIR": "nowhere",
    "PYTHONUSERBASE": "/nowhere",
    "PYTHONNOUSERSITE": "1",
    "PYTHONINSPECT": "1",
    "PYTHONWARNINGS": "error",
    "PYTHONOPTIMIZE": "2",
    "PYTHONIOENCODING": "utf-16",
    "PYTHONUTF8": "maybe",
    "PYTHONVERBOSE": "1",
    "PYTHONPROFILEIMPORTTIME": "1",
    "PYTHONMALLOC": "nonsense",
    "PYTHONHASHSEED": "nonsense",
}
SHADOWS = ("sitecustomize", "encodings", "re", "json", "flux", "flux_cmd", "typer", "zmq", "cbor2")


@pytest.fixture
def for_jobs(tmp_path):
    for name in SHADOWS:
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(f"raise SystemExit('a foreign {name}')")
    return SETTINGS | {"PYTHONPATH": str(tmp_path), "PYTHONSTARTUP": f"{tmp_path}/re/__init__.py"}


def output_of(*command, **options):
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=100, **options
    )
    assert (result.returncode, result.stderr) == (0, b"")
    return os.fsdecode(result.stdout)


def variables_in(output):
    return dict(entry.split("=", 1) for entry in output.split("\0")[:-1])


def test_help_is_the_same(for_jobs, tmp_path):
    plain = output_of("flux", "run", "--help")
    assert output_of("flux", "run", "--help", env=os.environ | for_jobs, cwd=tmp_path) == plain


@pytest.mark.parametrize(
    "words", ["start", "start flux run", "start flux alloc -n1 flux run"], ids=str
)
def test_programs_get_every_variable(for_jobs, tmp_path, words):
    output = output_of("flux", *words.split(), "env", "-0", env=os.environ | for_jobs, cwd=tmp_path)
    assert variables_in(output).items() >= for_jobs.items()


def test_the_shell_in_the_command_leaves_no_trace(for_jobs):
    given = for_jobs | {"a.b-c": "1", "BASH_FUNC_module%%": "() { :\n}", "PWD": "/stale"}
    given |= {"IFS": "x", "PS1": "> ", "script": "mine", "first": "\udcff\n\n", "EMPTY": ""}
    given |= {f"LARGE{n}": "x" * 100_000 for n in range(3)}
    assert variables_in(output_of(FLUX, shutil.which("env"), "-0", env=given)) == given


def test_flux_python_is_the_users_own():
    code = "import sys; print(sys.flags.optimize, sys.flags.isolated)"
    environment = os.environ | {"PYTHONOPTIMIZE": "2"}
    assert output_of("flux", "python", "-c", code, env=environment) == "2 0\n"


def test_the_process_is_called_flux():
    assert output_of("flux", "start", "sh", "-c", "cat /proc/$PPID/comm") == "flux\n"


def test_a_link_works_and_a_copy_says_what_it_lacks(tmp_path):
    (tmp_path / "a link").symlink_to(FLUX)
    assert output_of(tmp_path / "a link", "version") == output_of("flux", "version")
    copy = shutil.copy(Path(FLUX), tmp_path)
    result = subprocess.run([copy, "version"], capture_output=True, text=True, timeout=100)
    assert result.returncode == 127 and "pureflux is missing" in result.stderr
