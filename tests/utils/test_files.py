import stat

import pytest

from llmguard._utils.files import create_private_file, read_text_file, write_private_file
from llmguard.errors import InputError


def test_read_text_file_strips_a_byte_order_mark_and_rejects_other_encodings(tmp_path):
    path = tmp_path / "prompt.txt"
    with pytest.raises(InputError, match="cannot read"):
        read_text_file(path, InputError)
    path.write_text("café", encoding="utf-8-sig")
    assert read_text_file(path, InputError) == "café"
    path.write_text("café", encoding="latin-1")
    with pytest.raises(InputError, match="not UTF-8"):
        read_text_file(path, InputError)


def test_create_private_file_sets_modes_and_keeps_existing_content(tmp_path):
    path = tmp_path / "data" / "store.db"
    create_private_file(path)
    path.write_text("content")
    create_private_file(path)
    assert [stat.S_IMODE(entry.stat().st_mode) for entry in (path.parent, path)] == [0o700, 0o600]
    assert (path.read_text(), path.with_name(".gitignore").read_text()) == ("content", "*\n")


def test_write_private_file_replaces_the_file_only_on_success(tmp_path):
    path = tmp_path / "out.txt"
    with write_private_file(path, InputError) as file:
        file.write("first")
    with pytest.raises(KeyError), write_private_file(path, InputError):
        raise KeyError
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("first", 0o600)
    assert list(tmp_path.iterdir()) == [path]
