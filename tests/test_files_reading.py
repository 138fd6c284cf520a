import gzip
import os

import pytest

from gpt2lab.errors import LabError
from gpt2lab.files import MAX_TEXT_BYTES, read_json, read_text

TEXT = "Café 猫\n\n🦊 end\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_and_line_endings_leave_no_trace(tmp_path, encoding, newline):
    file = tmp_path / "text.txt"
    file.write_bytes(("\ufeff" + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(file) == TEXT


@pytest.mark.parametrize("text", [TEXT, "", " form\ffeed \u2028 "])
def test_plain_utf8_is_unchanged(tmp_path, text):
    file = tmp_path / "text.txt"
    file.write_bytes(text.encode())
    assert read_text(str(file)) == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Café au lait".encode("cp1252"), "Windows-1252"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (gzip.compress(TEXT.encode(), mtime=0), "compressed"),
        ("猫と犬".encode("shift_jis"), "legacy encoding"),
        (b"\xff\xfe\0\1\0\0", "binary"),
        (b"padded\0\n", "NUL bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("plain".encode("utf-16-le"), "UTF-16"),
        ("cut".encode("utf-16")[:-1], "cut off"),
    ],
)
def test_what_is_not_unicode_text_is_refused(tmp_path, content, cause):
    file = tmp_path / "text.txt"
    file.write_bytes(content)
    with pytest.raises(LabError, match=cause):
        read_text(file)


@pytest.mark.parametrize("name", ["absent.txt", "", "a\0b"])
def test_a_missing_file_or_a_folder_is_named(tmp_path, name):
    with pytest.raises(LabError, match=tmp_path.name):
        read_text(tmp_path / name)


def test_a_character_and_a_line_ending_may_straddle_two_reads(tmp_path):
    (file := tmp_path / "text.txt").write_bytes("猫\r\n".encode() * 900_000)
    assert read_text(file) == "猫\n" * 900_000


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")  # noqa: PTH112
def test_a_pipe_is_read():
    reader, writer = os.pipe()
    os.write(writer, TEXT.encode("utf-16"))
    os.close(writer)
    assert read_text(f"/dev/fd/{reader}") == TEXT
    os.close(reader)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (file := tmp_path / "huge.txt").open("wb") as sparse:
        sparse.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(LabError, match="1,073,741,824 bytes"):
        read_text(file)


@pytest.mark.parametrize("content", ['{"cut": ', "[1]"])
def test_json_must_be_one_whole_object(tmp_path, content):
    file = tmp_path / "config.json"
    file.write_text(content)
    with pytest.raises(LabError, match="JSON"):
        read_json(file)


@pytest.mark.parametrize("length", [10, 11_000_000])
def test_one_legacy_byte_is_refused_wherever_it_lies_and_whatever_the_file_declares(tmp_path, length):
    (file := tmp_path / "text.txt").write_bytes(b"# coding: latin-1\n" + b"a" * length + b"\xe9 " + b"b" * length)
    with pytest.raises(LabError, match="legacy encoding"):
        read_text(file)


@pytest.mark.parametrize("text", ["+/v8 looks like the mark of UTF-7", "\x1b$B" * 50, "Ã©¿½" * 500, "\1\2\3"])
def test_utf8_that_looks_like_something_else_is_still_utf8(tmp_path, text):
    (file := tmp_path / "text.txt").write_bytes(text.encode())
    assert read_text(file) == text
