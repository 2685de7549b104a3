from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from voltray import ConfigError
from voltray.configuration.documents import read_document

CLEAN = 'name: Zoë\nscript: |\n  a\n  b\nlist:\n  - "x"\n'


def read(content):
    Path("f.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_document("f.yaml")


@pytest.mark.parametrize("content", ["", "\n\n", "# only a comment\n", "---\n", "\ufeff", "---\n# nothing\n...\n"])
def test_a_file_with_nothing_in_it_has_no_settings(content):
    assert read(content) == {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_alike(encoding):
    document = read(CLEAN.replace("\n", "\r\n").encode(encoding))
    assert document == {"name": "Zoë", "script": "a\nb\n", "list": ["x"]}
    assert str(document["list"].places[0]) == "f.yaml:6"


def test_a_closing_separator_is_not_a_second_document():
    assert read("---\na: 1\n---\n") == {"a": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\nb:\n  c: 1\n  c: 2\n", 'f.yaml:4: "c" is given twice; it is also at f.yaml:3'),
        ("a: 1\n---\nb: 2\n", "f.yaml:3: a second document"),
        ("- a\n", "f.yaml:1: expected settings"),
        ("a:\n\tb: 1\n", "f.yaml:2: YAML allows no tab here"),
        ("a:\n\xa0\xa0b: 1\n", "f.yaml:2: there are no-break spaces"),
        ("a:\n  b:\xa01\n", "f.yaml:2: there are no-break spaces"),
        ("a:\xa01\nb: 2\n", "f.yaml:2: there are no-break spaces"),
        ("a: topic\xa0\n", "f.yaml:1: there are no-break spaces"),
        ("```yaml\na: 1\n```\n", "f.yaml:1: .*Markdown's fences"),
        ('a: 1\npath: "C:\\Users\\me"\n', "f.yaml:2: .*Windows path"),
        ('a: "open\nb: 1\nc: 2\n', "f.yaml:1: "),
        ("a: {{ b }}\n", "f.yaml:1: a key must be a name"),
        ("a: {b: ${c}}\n", "f.yaml:1: .*placeholder} in quotes"),
        ("a: !!int many\n", "f.yaml:1: the value is not of the type"),
        (CLEAN.encode("cp1252"), "not UTF-8 or UTF-16 text.*save it as UTF-8"),
        ("a: &a [*a]\n", "nested more than 64 deep"),
        pytest.param("a: " + "[" * 600, "nested more than 64 deep", id="deep"),
        pytest.param("#" * 5_000_000, "larger than 4 MB", id="large"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


@pytest.mark.parametrize("shape", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_cannot_expand_without_bound(shape):
    levels = [f"a{n}: &a{n} " + shape.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 20)]
    with pytest.raises(ConfigError, match="more than 200,000 values"):
        read("\n".join(["a0: &a0 {x: 1}", *levels]))


@pytest.mark.parametrize("value", ["!!python/object/apply:os.mkdir [made]", "!!python/name:os.mkdir", "!!set {a}"])
def test_no_object_is_constructed(value):
    with pytest.raises(ConfigError, match=r"f\.yaml:1: YAML tags are not read"):
        read(f"a: {value}\n")
    assert not Path("made").exists()


@pytest.mark.parametrize("password", ["*hunter22", "!hunter22", "&hunter22!", "@hunter22", '"hunter22', "hunter22: x"])
def test_a_syntax_error_does_not_quote_the_value(password):
    with pytest.raises(ConfigError) as raised:
        read(f"password: {password}\n")
    assert "hunter22" not in str(raised.value)


def test_values_are_read_as_they_look():
    document = read("on: NO\nzip: 01234\nport: 1:30\nday: 2024-01-02\nn: -12\nf: 1e3\ng: .5\nt: True\nnone:\neq: =\n")
    texts = {"on": "NO", "zip": "01234", "port": "1:30", "day": "2024-01-02", "eq": "="}
    assert document == texts | {"n": -12, "f": 1000.0, "g": 0.5, "t": True, "none": None}


def test_merged_keys_yield_to_own_ones_and_keep_their_lines():
    document = read("base: &base\n  a: 1\n  b: 2\nown:\n  b: 3\n  <<: *base\n")
    assert document["own"] == {"a": 1, "b": 3}
    assert [document["own"].places[key].line for key in "ab"] == [2, 5]


NAMES = st.text("abcxyz_.", min_size=1, max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters(codec="utf-8"), max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)


def test_what_a_library_writes_is_read_back():
    @settings(derandomize=True, max_examples=60, deadline=None, database=None)
    @given(st.dictionaries(NAMES, VALUES, max_size=3))
    def check(data):
        assert read(yaml.safe_dump(data, default_style='"')) == data

    check()
