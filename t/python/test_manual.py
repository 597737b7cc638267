"""The manual is true: its commands run as written, its links lead somewhere, and it names all."""

import doctest
import re
from pathlib import Path

import pytest

from flux_broker.services import attributes
from flux_cmd.framework import dispatch, unsupported

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLES = ROOT / "etc/examples"
BLOCK = re.compile(r"(?:as `(\S+)`:\n\n)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.fixture
def enter(on_terminal):
    """``enter(command)`` types at a shell, and returns the exit code and the output."""
    # Inner shells inherit the prompt. The status line would appear only on a slow machine.
    shell = on_terminal("sh", "-i", PS1="<<$?>>", FLUX_ATTACH_NONINTERACTIVE="1")

    def answer():
        prompt = shell.expect(r"<<(\d+)>>")
        text = prompt.string[: prompt.start()].decode()
        return int(prompt[1]), re.sub(r"\x1b(\[[\d;?]*\w|[78])|\r", "", text)

    def enter_command(command):
        shell.type(f"{command}\n")
        return answer()

    answer()
    enter_command("stty -echo rows 40 cols 120")
    return enter_command


def is_as_shown(shown, output):
    """Job ids vary, and ``...`` stands for anything."""
    shown, output = (re.sub(r"ƒ\w+", "ID", text).strip() for text in (shown, output))
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown, output, flags)


def test_the_readme(enter, tmp_path):
    blocks = BLOCK.findall(page("README.md"))
    install, first_run, script, check = (text.strip() for _, _, text in blocks)
    assert (install, check) == ("pip install .", "make check")  # CI does these itself.
    code, output = enter(first_run)
    assert code == 0, output[-2000:]
    assert len(set(re.findall(r"ƒ\w+", output))) == 5000
    assert re.findall(r"([\d.]+)%", output)[-1] in ("100", "100.0"), "the progress bar ends full"
    (tmp_path / "script.py").write_text(script)
    code, output = enter("flux python script.py")
    assert (code, output.split()[-1]) == (0, str(sum(x * x for x in range(40_000))))


def test_the_tutorial(enter, tmp_path):
    steps = 0
    for file, language, text in BLOCK.findall(page("docs/tutorial.md")):
        if file:
            (tmp_path / file).write_text(text)
            continue
        assert language == "console", f"this block would not be run: {text}"
        session = [step.partition("\n") for step in re.split(r"(?m)^\$ ", text)[1:]]
        for (command, _, shown), following in zip(session, [*session[1:], [""]], strict=True):
            code, output = enter(command)
            assert code == 0 or following[0] == "echo $?", f"$ {command}\n{output}"
            assert is_as_shown(shown, output), f"$ {command}\n{output}"
            steps += 1
    assert steps == page("docs/tutorial.md").count("\n$ ")


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page(path)))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page(path)))
    for link in re.findall(r"\]\(((?!https:)[^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\((.*?)\)", page("README.md"))
    assert {ROOT / name for name in [*listed, "README.md"]} == set(PAGES)


def commands(group=dispatch.ALL, path="flux"):
    for name in dispatch.names(group):
        found = dispatch.child(group, name)
        yield from (
            [(f"{path} {name}", found)] if callable(found) else commands(found, f"{path} {name}")
        )


def test_every_command_is_named():
    named = set()
    for group, words in re.findall(
        r"(flux(?: [\w-]+)*) ([\w|\\-]+)[`\" ]", page("docs/commands.md")
    ):
        named |= {f"{group} {word}" for word in re.split(r"\\?\|", words)}
    missing = [
        name for name, _ in commands() if not any(f"{n} ".startswith(f"{name} ") for n in named)
    ]
    assert missing == []


def test_all_that_is_refused_is_named():
    options = {flags.split()[-1] for table in unsupported.OPTIONS.values() for flags in table}
    words = set(re.findall(r"[\w-]+", page("docs/differences.md")))
    assert "--with-imp" in options
    assert options.union(*unsupported.COMMANDS.values()) - words == set()


def test_every_attribute_is_named():
    named = set(re.findall(r"`([^`]+)`", BLOCK.sub("", page("docs/configuration.md"))))
    assert {*attributes._SETTINGS, *attributes._FACTS} - named == set()


def test_the_example_of_queues(start):
    instance = start("-s3", "-c", EXAMPLES / "queues.toml")
    instance.flux("queue", "start", "--all")
    instance.flux("run", "true")
    instance.flux("run", "-q", "debug", "true")
    assert instance.flux("jobs", "-ano", "{queue} {duration!F}") == "debug 10m\nbatch 1h"
    assert "exceeds" in instance.run("flux", "run", "-q", "debug", "-N3", "true").stderr


def test_the_example_of_a_campaign(start):
    instance = start("-c", EXAMPLES / "campaign.toml")
    assert instance.flux("getattr", "tbon.peer-timeout") == "5m"
    assert instance.flux("run", "echo", "ran") == "ran"


def test_the_example_of_a_made_up_cluster(start):
    example = EXAMPLES / "made-up-cluster.toml"
    instance = start("-c", example)
    for command in re.findall(r"(?m)^#     flux (.*)", example.read_text()):
        instance.flux(*command.split())
    assert instance.flux("jobs", "-ano", "{status} {nodelist}") == "COMPLETED node[900-999]"
