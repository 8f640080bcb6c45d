import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl.errors import UsageError
from rl.files.text import decode, read_text

# Left to guess, the decoder takes each of these for another alphabet.
SHORT = ["# José", 'a = "é"', 'text = "VOUS ÊTES MORT"', 'a="5 €"', 'x = "“hi” \u2013 ñ"', 'k = "½ ° ² µ"', "é"]


@pytest.mark.parametrize("text", SHORT)
def test_short_western_text_is_read_rightly_and_with_a_warning(text):
    with pytest.warns(UserWarning, match="my.toml is not UTF-8"):
        assert decode(text.encode("cp1252"), "my.toml") == text


@given(
    st.sampled_from(SHORT) | st.text(st.characters(codec="utf-8", exclude_characters="\0\x1a\ufeff")),
    st.sampled_from([1, 700]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_unicode_is_never_taken_for_anything_else(text, repeats, encoding):
    assert decode((text * repeats).encode(encoding), "file") == text * repeats


@pytest.mark.parametrize("data", ["lr = 1".encode("utf-16-le"), b"PK\x03\x04\0\0x", "# 。、".encode("cp932")])
def test_other_bytes_are_refused(data):
    with pytest.raises(UsageError, match="file is not a text file.*save it as UTF-8"):
        decode(data, "file")


def test_line_endings(tmp_path):
    (tmp_path / "a").write_bytes(b"1\r\n2\r3\n")
    assert read_text(tmp_path / "a") == "1\n2\n3\n"
