"""Configuration files, as people save them."""

import pytest

from flux import _config

CLEAN = '[queues."débug"]\nrequires = ["small"]\n'


def test_windows_line_ends_a_mark_and_editors_files_change_nothing(tmp_path):
    (tmp_path / "a.toml").write_bytes(CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    (tmp_path / ".#a.toml").symlink_to("someone@host.1234")
    assert _config.load(str(tmp_path)) == {"queues": {"débug": {"requires": ["small"]}}}


def test_an_invisible_character_is_shown():
    with pytest.raises(OSError, match=r"a.toml: .*line 2.*requires =\\xa0"):
        _config.parse("a.toml", CLEAN.replace("= ", "=\xa0").encode())
