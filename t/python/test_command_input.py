"""Every file and stream that a command reads has a limit, and is read as users really save it."""

import json

import pytest

from flux.hostlist import Hostlist
from flux.idset import IDset
from flux.resource import ResourceSet
from flux_broker.boot import certificate
from flux_common.formats import taskmap
from flux_common.formats.config import loading

R = {
    "version": 1,
    "execution": {"R_lite": [{"rank": "0", "children": {"core": "0-1"}}], "nodelist": ["a"]},
}
#: Each reads the file ``input.py``, by its name or on standard input.
READERS = {
    "job submit": "24 MiB",
    "job submit input.py": "24 MiB",
    "job id": "1 MiB",
    "job namespace": "1 MiB",
    "job memo f1 a=-": "4 MiB",
    "logger": "1 MiB",
    "hostlist": "16 MiB",
    "R decode": "16 MiB",
    "R parse-config input.py": "4 MiB",
    "resource reload input.py": "16 MiB",
    "config load": "4 MiB",
    "config get -c input.py": "4 MiB",
    "start -c input.py true": "4 MiB",
    "start --conf=input.py true": "4 MiB",
    "module load input.py": "16 MiB",
}


def refusal(instance, directory, command):
    result = instance.run("sh", "-c", f"flux {command} <input.py", cwd=directory)
    assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize(("command", "limit"), [*READERS.items(), ("kvs put -r a=-", "32 MiB")])
def test_endless_input_is_refused_with_the_limit(instance, tmp_path, command, limit):
    (tmp_path / "input.py").symlink_to("/dev/zero")
    assert f"over the limit of {limit}" in refusal(instance, tmp_path, command)


@pytest.mark.parametrize("command", READERS)
def test_utf16_is_named_as_the_cause(instance, tmp_path, command):
    (tmp_path / "input.py").write_text("{}\r\n", "utf-16")
    assert "is not UTF-8 text" in refusal(instance, tmp_path, command)


@pytest.mark.parametrize(
    ("command", "text", "output"),
    [
        ("job id", "f2\nƒ3\n", "1\n2"),
        ("hostlist", "# mine\nnode1\n\n  node2 # gpu\n#node3\nnode4#old\n", "node[1-2,4]"),
        ("R decode -s", json.dumps(R, indent=1) + "\n" + json.dumps(R), "rank0/core[0-1]"),
        ("config get -c - a", 'a = """x\ny"""\n', "x\ny"),
    ],
)
def test_a_byte_order_mark_and_windows_line_ends_change_nothing(instance, command, text, output):
    saved = "\ufeff" + text.replace("\n", "\r\n")
    assert instance.flux(*command.split(), input=saved, encoding="utf-8") == output


def test_a_stray_byte_in_a_document_is_found_by_its_line(tmp_path):
    (tmp_path / "a.toml").write_text("a = 1\n# café\n", "latin-1")
    with pytest.raises(OSError, match="not UTF-8 text, at line 2"):
        loading.load(str(tmp_path))


def test_a_folder_of_configuration_has_one_limit(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.toml").write_text("#" * (3 << 20))
    with pytest.raises(OSError, match="over the limit of 4 MiB"):
        loading.load(str(tmp_path))


@pytest.mark.parametrize("name", ["site.toml.txt", "site.TOML"])
def test_a_misnamed_configuration_is_not_passed_over(tmp_path, name):
    (tmp_path / name).write_text("a = 1\n")
    with pytest.raises(OSError, match="would not be read"):
        loading.load(str(tmp_path))


@pytest.mark.parametrize(("suffix", "limit"), [("toml", "4 MiB"), ("yaml", "256 KiB")])
def test_files_of_named_formats_have_a_limit(instance, tmp_path, suffix, limit):
    (tmp_path / "flux").mkdir()
    (tmp_path / f"flux/flux-jobs.{suffix}").write_text("#" * (5 << 20))
    result = instance.run("env", f"XDG_CONFIG_HOME={tmp_path}", "flux", "jobs", "-o", "mine")
    assert f"over the limit of {limit}" in result.stderr


def test_certificates_as_they_are_saved(tmp_path):
    path, keys = tmp_path / "cert", certificate.Keys.generate()
    certificate.save(str(path), keys, {})
    text = path.read_text()
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert certificate.load(str(path)) == keys
    for content, cause in (text.encode("utf-16"), "not UTF-8"), (b"\n" * 70_000, "limit of 64 KiB"):
        path.write_bytes(content)
        with pytest.raises(OSError, match=cause):
            certificate.load(str(path))


@pytest.mark.parametrize(
    ("kind", "text", "limit"),
    [
        (IDset, "1-9999999999", "4294967293"),
        (IDset, "1-99999999999", "4294967293"),
        (IDset, "9" * 5000, "4294967293"),
        (Hostlist, "n[1-99999999999]", "1048576 hosts"),
        (Hostlist, f"n[1-{'9' * 30}]", "18 digits"),
    ],
    ids=range(5),
)
def test_a_set_that_is_too_large_is_refused_with_the_limit(kind, text, limit):
    with pytest.raises(ValueError, match=limit):
        kind(text)


def test_the_lines_of_a_host_file_share_one_limit(instance):
    result = instance.run("flux", "hostlist", input="n[1-600000]\n" * 1000)
    assert "limit of 1048576 hosts" in result.stderr


def test_comments_in_the_host_file_of_a_task_map():
    text = "# b first\nb # twice\nb\n#c\na\n"
    assert taskmap.from_hostfile(text, ["a", "b"], 3) == [[2], [0, 1]]
    with pytest.raises(ValueError, match="names no host"):
        taskmap.from_hostfile("# a\n", ["a"], 1)


@pytest.mark.parametrize("line", ["b slots=4", "b:4", "b 4", "b;c", '"b"', "// b"])
def test_what_is_not_a_name_in_a_host_file_is_refused(instance, line):
    result = instance.run("flux", "hostlist", input=f"a\n\n{line}\n")
    assert result.returncode == 1 and "line 3: " in result.stderr
    with pytest.raises(ValueError, match=r"line 2: .* is not a host"):
        taskmap.from_hostfile(f"a\n{line}\n", ["a", "b"], 2)


@pytest.mark.parametrize("text", ["(vector,(0,1,1),(1,x,1))", "(vector,(0,1,1)", "(vector,(0,1))"])
def test_no_part_of_a_task_map_is_passed_over(text):
    with pytest.raises(ValueError, match="PMI's form"):
        taskmap.parse(text)


@pytest.mark.parametrize("command", ["kvs put --raw a=- b=-", "job memo f1 a=- b=-"])
def test_standard_input_is_not_read_twice(instance, command):
    assert "only one value" in instance.run("flux", *command.split(), input="1").stderr


def test_an_intersection_of_several_sets():
    def cores(ids):
        entry = {"rank": "0", "children": {"core": ids}}
        return ResourceSet({**R, "execution": {**R["execution"], "R_lite": [entry]}})

    assert cores("0-7").intersect(cores("2-9"), cores("0-4").encode()).rlist == "rank0/core[2-4]"
    assert cores("0-7").intersect(cores("2-9"), ResourceSet()).nnodes == 0
