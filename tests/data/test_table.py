import gzip
import re
import unicodedata

import numpy as np
import pytest

import fusile as fs

HEADER = "length,weight,kind\n"
BODY = "5.1,1200,tea\n-4.25,1350,café\n1234.5,980,tea\n0.125,12000,café\n"
CLEAN = HEADER + BODY
X = np.array([[5.1, 1200], [-4.25, 1350], [1234.5, 980], [0.125, 12000]], np.float32)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return fs.data.read_csv(tmp_path / "table.csv", **options)

    return read


def german(text):
    return text.replace(",", ";").replace(".", ",")


SAVED = {
    "clean": str,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no BOM": lambda text: text.encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last line end": str.strip,
    "semicolons": lambda text: text.replace(",", ";"),
    "bars": lambda text: text.replace(",", "|"),
    "decimal commas": german,
    "quoted decimal commas": lambda text: re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', text),
    "thousands commas": lambda text: text.replace("1234.5", '"1,234.5"').replace("1350", '"1,350"'),
    "thousands points": lambda text: german(text).replace("1234", "1.234").replace("1350", "1.350"),
    "thousands spaces": lambda text: german(text).replace("12000", "12\u202f000"),
    "quotes and spaces": lambda text: re.sub(r"[^,\n]+", r' "\g<0>" ', text),
    "spaces": lambda text: text.replace(",", " ,\xa0"),
    "sep=": lambda text: "sep=:\n" + text.replace(",", ":"),
    "title": lambda text: "Drinks of 2024\n\n" + text,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n,,\n"),
    "trailing separators": lambda text: text.replace("\n", ",,\n"),
    "empty first column": lambda text: re.sub(r"(?m)^", ",", text),
    "minus": lambda text: text.replace("-", "\N{MINUS SIGN}"),
    "exponent": lambda text: text.replace("1200,", "1.2E+03,"),
    "one accent apart": lambda text: text.replace("é", unicodedata.normalize("NFD", "é"), 1),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("text, label", [(CLEAN, "kind"), (CLEAN, -1), (BODY, 2)], ids=["name", "position", "bare"])
def test_however_it_was_saved(read, text, label, how):
    table = read(SAVED[how](text), label=label)
    np.testing.assert_array_equal(table.x, X, strict=True)
    np.testing.assert_array_equal(table.y, np.array([1, 0, 1, 0], np.int64), strict=True)
    assert table.classes == ("café", "tea")
    assert (table.x_names, table.y_names) == ((("length", "weight"), ("kind",)) if text is CLEAN else (None, None))


@pytest.mark.parametrize("above", ["Drinks,,\n,,\n", "Drinks; hot, cold\n", "Rows:,4\nBy:,me\n", "# "])
def test_notes_above_a_header(read, above):
    table = read(above + CLEAN, label=-1)
    assert table.x.tolist() == X.tolist() and table.x_names == ("length", "weight")


def test_choosing_columns(read):
    x, y = read(CLEAN, target="LENGTH", ignore="kind")
    np.testing.assert_array_equal(np.hstack([y, x]), X, strict=True)
    table = read(CLEAN, features=["weight", 0])
    assert table.x.tolist() == X[:, ::-1].tolist() and table.y is table.y_names is table.classes is None
    table = read('a,note,b,c\n1,"two,\nlines",2,3\n4,,5,6\n', target=["c", "b"], features="a")
    assert table.y.tolist() == [[3, 2], [6, 5]] and table.y_names == ("c", "b")


def test_a_table_splits(read):
    table = read(CLEAN, label="kind")
    train, test = fs.data.split(table, 0.5, stratify=table.y)
    assert sorted(train.y) == sorted(test.y) == [0, 1] and test.classes == table.classes


@pytest.mark.parametrize(
    "labels, given, numbers, classes",
    [
        ("3 1 3.0", None, [3, 1, 3], None),
        ("1 -1 +1", None, [1, 0, 1], (-1, 1)),
        ("3 1 3", [3, 2, 1], [0, 2, 0], (3, 2, 1)),
        ("c c c", ("a", "b", "c"), [2, 2, 2], ("a", "b", "c")),
        ("a A NA 7", np.array(["7", "A", "NA", "a"]), [3, 1, 2, 0], ("7", "A", "NA", "a")),
    ],
)
def test_the_numbers_of_classes(read, labels, given, numbers, classes):
    table = read("x,y\n" + "".join(f"0,{label}\n" for label in labels.split()), label="y", classes=given)
    assert (table.y.tolist(), table.y.dtype, table.classes) == (numbers, np.int64, classes)


DOUBTFUL = [
    ("a;b\n1,234;7\n", "line 2: '1,234' in column 'a' is ambiguous", {"decimal": ","}, [[1.234, 7]]),
    ('a,b\n"1,234",7\n', "it may be 1.234 or 1234", {"decimal": "."}, [[1234, 7]]),
    ("a\tb\n1.234\t7\n", "'1.234' in column 'a' is ambiguous", {"decimal": ","}, [[1234, 7]]),
    ("a;b\n1.234;2,5\n", "'1.234' in column 'a' is ambiguous", {"decimal": ","}, [[1234, 2.5]]),
    ("a\n1,5\n2,5\n", "pass decimal=',' if that is one number", {"decimal": ","}, [[1.5], [2.5]]),
    ("0,1,2\n5,3,8\n", "line 1: ['0', '1', '2'] may be the header", {"header": True}, [[5, 3, 8]]),
    ("400,410,420\n.5,.3,.8\n", "may be the header", {"header": True}, [[0.5, 0.3, 0.8]]),
    ("2019,2020\n5,3\n", "may be the header", {"header": False}, [[2019, 2020], [5, 3]]),
    ("age,2019\n5,3\n", "may be the header", {"header": True}, [[5, 3]]),
    ("Report,\n5,3\n", "may be the header", {"skip_lines": [1]}, [[5, 3]]),
    ("a,b\ncm,kg\n5,3\n", "line 2: 'cm' in column 'a' is not a number", {"skip_lines": [2]}, [[5, 3]]),
    (",a\n0,5\n1,3\n", "Column 0 has no name", {"ignore": 0}, [[5], [3]]),
    ("a,b\n1,5\n2,3\n4,1\n7,9\n", "line 5: ['7', '9'] is the sum", {"totals": True}, [[1, 5], [2, 3], [4, 1]]),
    ("a\n1\n2\n4\n7\n", "is the sum", {"totals": False}, [[1], [2], [4], [7]]),
    ("a,b\n1,5\nTotal:,5\n", "line 3: 'Total:' marks a row of totals", {"totals": True}, [[1, 5]]),
    ("1 5\n2  3\n", "pass delimiter=", {"delimiter": " "}, [[1, 5], [2, 3]]),
    ("長さ,重さ\n1,5\n".encode("shift_jis"), "encoding=", {"encoding": "shift_jis"}, [[1, 5]]),
]


@pytest.mark.parametrize("content, message, options, expected", DOUBTFUL)
def test_an_option_settles_a_doubt(read, content, message, options, expected):
    with pytest.raises(fs.Error, match=re.escape(message)):
        read(content)
    np.testing.assert_array_equal(read(content, **options).x, np.float32(expected))


WRONG = [
    (CLEAN + "1,tea\n", "line 6: ['1', 'tea'] has 2 values, but line 1"),
    (CLEAN + "1,5,2,tea\n", "line 6: ['1', '5', '2', 'tea'] has 4 values"),
    (CLEAN + "1,,tea\n", "line 6: '' in column 'weight' is a missing value"),
    (CLEAN + "1,2,\n", "line 6: '' in column 'kind' is a missing value"),
    (CLEAN + "NaN,2,tea\n", "'NaN' in column 'length' is a missing value"),
    (CLEAN + "1,2,?\n", "'?' in column 'kind' is a missing value"),
    *[
        (CLEAN + f"{cell},2,tea\n", f"{cell!r} in column 'length' is not a")
        for cell in ("inf", "1_0", "5%", "1e", "2²")
    ],
    (CLEAN + "1e39,2,tea\n", "too large for float32"),
    (CLEAN + '"1,5",2,tea\n', "line 6: '1,5' in column 'length' has a decimal comma"),
    (CLEAN + "1,2,Tea\n", "line 6: 'Tea' in column 'kind' is another spelling of 'tea' on line 2"),
    (CLEAN + "1,2,3\n", "'3' in column 'kind' is a number among names"),
    (CLEAN + "1,2,Total\n", "line 6: 'Total' marks a row of totals"),
    (CLEAN + "1,2,Subtotal\n" + BODY, "skip_lines=[6]"),
    (CLEAN + CLEAN, "line 6: 'length' in column 'length' is not a number"),
    (CLEAN + '1,2,"tea\n' + BODY, "line 6: A quote in"),
    (CLEAN + '1,2,"te\na"\n', "line 6: 'te\\na' in column 'kind' has a line break"),
    (CLEAN.encode() + "1,2,café\n".encode("cp1252"), "line 6: b'\\xe9' is not utf-8"),
    ("x,y\n1,0\n2,0.5\n", "line 3: '0.5' in column 'y' is not the number of a class"),
    ("x,y\n1,0\n2,1\n9,one\n", "line 4: 'one' in column 'y' is text among numbers"),
    (HEADER, "no rows of data"),
    (" \n,,\n", "no rows of data"),
    (b"PK\x03\x04\x14\0", "Excel workbook"),
    (b"\xd0\xcf\x11\xe0\xa1", "Excel workbook"),
    (b"abc\0\1\2", "not CSV text"),
    (gzip.compress(CLEAN.encode())[:-9], "truncated"),
]


@pytest.mark.parametrize("content, message", WRONG, ids=[message for _, message in WRONG])
def test_a_fault_is_named(read, content, message):
    with pytest.raises(ValueError, match=re.escape(message)) as raised:
        read(content, label=-1)
    assert isinstance(raised.value, fs.Error) and "table.csv" in str(raised.value)


@pytest.mark.parametrize(
    "first",
    [
        "n/a,n/a,tea",
        ",,tea",
        "x,7,tea",
        "x,y,tea",
        "5 cm,7 g,mate",
        "1,tea",
        "5",
        "tea",
        "tea;1;2",
        '"tea,1,2"',
        "1,2,",
    ],
)
def test_a_spoilt_first_row_is_not_lost(read, first):
    with pytest.raises(fs.Error, match="line 1"):
        read(f"{first}\n{BODY}", label=-1)


def test_a_header_of_numbers_is_not_data(read):
    with pytest.raises(fs.Error, match="may be the header"):
        read("0.5,1.7,kind\n" + BODY, label=-1)
    with pytest.raises(fs.Error, match="may be the header"):
        read("id,0.5,1.7\n1,8,3\n", ignore=0)
    assert read("0.5,1.7,kind\n" + BODY, label="kind").x_names == ("0.5", "1.7")


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "pass label='kind'"),
        ({"label": "kin"}, "No column is called 'kin'. The line has ['length', 'weight', 'kind']"),
        ({"label": 3}, "There is no column 3"),
        ({"label": [0, 1]}, "one column"),
        ({"label": True}, "names or positions"),
        ({"label": 2, "target": 0}, "Both"),
        ({"label": 2, "features": ["kind"]}, "chosen twice"),
        ({"label": 2, "ignore": [0, 1]}, "left for the features"),
        ({"label": "kind", "header": False}, "header=False"),
        ({"label": 2, "header": False}, "line 1: 'length' in column 0 is not a number"),
        ({"label": 2, "classes": ["tea", "cafe"]}, "line 3: 'café' in column 'kind' is not one of the 2 classes"),
        ({"label": 2, "classes": ["tea", "tea"]}, "twice"),
        ({"label": 2, "classes": {"tea", "café"}}, "must be a list"),
        ({"classes": ["tea"]}, "no `label`"),
        ({"header": 0}, "`header`"),
        ({"skip_lines": 2}, "skip_lines=[1, 2]"),
        ({"skip_lines": [0]}, "at least 1"),
        ({"skip_lines": [9]}, "only 5 lines"),
        ({"delimiter": "\\t"}, "one character"),
        ({"decimal": ";"}, "`decimal`"),
        ({"encoding": "ansi-x"}, "no text encoding"),
    ],
)
def test_a_bad_option_is_named(read, options, message):
    with pytest.raises(fs.Error, match=re.escape(message)):
        read(CLEAN, **options)
