import pytest

from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.text import read_text

TEXT = "name: Jürgen's 🙂\r\nline\n"


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "with a mark"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_file_is_read_in_any_encoding_of_unicode(tmp_path, encoding, mark):
    content = (mark + TEXT).encode(encoding)
    (tmp_path / "file").write_bytes(content)
    assert read_text(tmp_path / "file", "it", max_bytes=len(content)) == TEXT


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "cannot be read: No such file"),
        (".", "cannot be read: Is a directory"),
        ("a\0b", "cannot be read"),
        ("latin", "is not Unicode text. Save it as UTF-8"),
        ("large", "is over 1 KiB"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_reason(tmp_path, name, message):
    (tmp_path / "latin").write_bytes("Jürgen".encode("latin-1"))
    (tmp_path / "large").write_bytes(b"#" * 1025)
    with pytest.raises(BadSpec, match=f"^it {message}"):
        read_text(tmp_path / name, "it", max_bytes=1024)
