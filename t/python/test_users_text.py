"""What a user wrote cannot drive the terminal when a command repeats it."""

import pytest

NAME = "a\x1b[2J\r"
SHOWN = r"a\x1b[2J\r"


@pytest.mark.parametrize(
    "command",
    [
        ["run", NAME],
        ["run", f"--cwd=/{NAME}", "true"],
        ["run", f"--output={NAME}", "true"],
        ["submit", "--wait", NAME],
        ["kvs", "ls", NAME],
        ["exec", "-r0", f"--dir=/{NAME}", "true"],
        ["exec", "-r0", "--verbose", NAME],
    ],
    ids=["exception", "log", "redirect", "sweep", "kvs", "remark", "step"],
)
def test_messages_show_control_characters_as_escapes(instance, command):
    messages = instance.run("flux", *command).stderr
    assert SHOWN in messages and "\x1b" not in messages


@pytest.mark.parametrize("listing", ["ls", "dir"])
def test_the_names_of_keys_are_escaped_on_a_terminal_and_exact_in_a_pipe(instance, listing):
    instance.flux("kvs", "put", f"odd.{NAME}=1")
    assert SHOWN in instance.run("script", "-qec", f"flux kvs {listing} odd", "/dev/null").stdout
    assert "a\x1b[2J" in instance.flux("kvs", listing, "odd")
