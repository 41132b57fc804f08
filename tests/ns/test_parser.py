"""NeuralScript's syntax: the spellings that mean the same, and the errors."""

import functools
import pickle
from dataclasses import replace

import pytest

import fusile as fs
from fusile.importers.ns.checker import check
from fusile.importers.ns.parser import MAX_ERRORS, MAX_NESTING, parse

SOURCE = """\
type Rows = Dynamic
type Width = 8
network Net {
    input: Tensor[Rows, Width] float32
    output: Tensor[Rows, 3] float32
    layer fc = Dense(in: Width, out: 3, activation: ReLU)
    forward(x) {
        var h = x -> fc
        return h * 2
    }
}
"""


def meaning(source):
    """The network without its positions and the names of its values."""
    (network,) = check(parse(source)).values()
    return network.input, network.output, network.layers, [replace(step, at=None) for step in network.forward.steps]


def error_of(source):
    with pytest.raises(fs.Error) as caught:
        parse(source)
    heading, line = str(caught.value).splitlines()
    assert heading == "Syntax error:"
    return line


def returning(expression):
    return f"network N {{ input: Tensor[3, 3] layer a = Dense(3, 3) forward(x) {{ return {expression} }} }}"


@pytest.mark.parametrize(
    "old, new",
    [
        ("\n", " "),
        ("\n", ";\n"),
        ("\n", "\r"),
        ("\n", " // größe → 大小\r\n"),
        ("\n", " # remark\n"),
        (" ", "\t"),
        (" ", "\u00a0"),
        (" ", "\n"),
        (" ", "/* a *\n/ b */"),
        (" float32", ""),
        ("float32", "float32,"),
        ("Width]", "Width,]"),
        ("ReLU)", "ReLU,)"),
        (", out: 3, ", " out: 3 "),
        ("in: Width, out: 3, activation: ReLU", "Width, 3, relu"),
        ("in: Width, out: 3", "out_features = 3, in_features = Width"),
        ("Dense", "Linear"),
        ("ReLU", '"RELU"'),
        ("= 8", "= 2 * (Later - 1) type Later = 5"),
        ("network Net {", "network Net { type Width = 16 / 2"),
        ("Rows,", "Undeclared,"),
        ("Tensor[Rows, Width] float32", "Table type Table = Tensor[Rows, Width]"),
        ("output: Tensor[Rows, 3] float32", ""),
        ("(x) {", "(x: Tensor[Rows, 8],) -> Tensor[Rows, 3] float32 {"),
        ("var h =", "let h: Tensor[Rows, 3] ="),
        ("var h = x -> fc", "var h = x h = h -> fc"),
        ("var h = x -> fc", "grad { var h = x -> fc }"),
        ("x -> fc", "fc(x)"),
        ("(x) {", "() { let x = input"),
        ("* 2", "* - -2.0e0"),
        ("* 2", "* (Width / 4)"),
        *(("var h = x", f"var {word} = x {word} = {word} var h = {word}") for word in ["in", "input", "grad", "type"]),
        *(("var h = x", f"let {word} = x var h = {word}") for word in ["layer", "train", "output", "returned", "vars"]),
    ],
)
def test_a_spelling_changes_nothing(old, new):
    assert old in SOURCE
    assert meaning(SOURCE.replace(old, new)) == meaning(SOURCE)


def test_members_come_in_any_order():
    lines = SOURCE.splitlines()
    assert meaning("\n".join([lines[2], *lines[6:10], *lines[5:2:-1], "}", *lines[:2]])) == meaning(SOURCE)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_an_encoding_moves_no_position(encoding):
    text = "/* é */ " + SOURCE
    assert parse(text.replace("\n", "\r\n").encode(encoding)) == parse(text) == parse("\ufeff" + text)


@pytest.mark.parametrize(
    "bare, bracketed",
    [
        ("x + x * x", "x + (x * x)"),
        ("x - x - x", "(x - x) - x"),
        ("x * x @ a / x", "((x * x) @ a) / x"),
        ("-x @ a", "(-x) @ a"),
        ("x + x @ a -> relu", "relu(x + (x @ a))"),
        ("x -> a + x", "(x -> a) + x"),
        ("x -> a * 2 + x * x -> a", "(((x -> a) * 2) + (x * x)) -> a"),
        ("x -> concat(x -> a, 0)", "concat(x, a(x), 0)"),
    ],
)
def test_precedence(bare, bracketed):
    assert meaning(returning(bare)) == meaning(returning(bracketed))


@pytest.mark.parametrize(
    "old, new, expected",
    [
        ("x -> fc", "x -> 3", "8:22  Expected a name, but found '3'"),
        ("h * 2", "h *", "10:5  Expected an expression, but found '}'"),
        ("h * 2", "h $ 2", "9:18  Expected a statement, an operator or '}', but found the character '$'"),
        ("ReLU)", "ReLU]", "6:57  Expected ')', ',' or a name, but found ']'"),
        ("var h =", "var h", "8:15  Expected ':' or '=', but found 'x'"),
        (
            "network",
            "networks",
            "3:1  Expected 'network', 'type' or the end of the file, but found 'networks'",
        ),
        ("forward", "/* forward", "7:5  This comment is never closed: expected '*/'"),
        (
            "    }\n}\n",
            "",
            "9:21  Expected a statement or '}', but found the end of the file, with the '{' at 7:16 still open",
        ),
    ],
)
def test_a_syntax_error_says_where_and_what_was_expected(old, new, expected):
    assert error_of(SOURCE.replace(old, new)) == f"  {expected}"


def test_each_faulty_statement_is_reported_and_nothing_that_follows_from_one():
    def places(*changes):
        with pytest.raises(fs.Error) as caught:
            parse(functools.reduce(lambda text, change: text.replace(*change), changes, SOURCE))
        return [fault.at.line for fault in caught.value.faults]

    faults = ("ReLU)", "ReLU] // {"), ("var h =", "var h"), ("h * 2", "h $ 2")
    assert places(*faults) == [6, 8, 9]
    assert places(("x -> fc", "fc(x"), ("h * 2", "h * 2 let 3")) == [9, 9]
    assert places(faults[0], ("forward(x)", "forward(x"), faults[2]) == [6, 7]
    assert places(("forward", "foward")) == [7]
    assert places(("h * 2", "h * 2\ntrain(x) { return 1 }")) == [10]
    assert places(("Net {", "Net")) == places(("Net {", "Net {}")) == [4]
    assert len(places(("var h =", "let 1\n" * 99 + "var h ="))) == MAX_ERRORS


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_an_invalid_byte_has_a_position(mark):
    data = mark + "type A = 1\r\n// é caf".encode() + b"\xe9\n"
    assert error_of(data) == "  2:9  The byte 0xE9 is not valid UTF-8; save the file as UTF-8"


def test_nesting_has_a_limit_which_the_checker_can_reach():
    def nested(depth):
        return returning("x + x * -relu(" * depth + "x" + " -> a)" * depth)

    assert len(meaning(nested(MAX_NESTING - 2))[3]) == 5 * (MAX_NESTING - 2)
    assert f"the limit is {MAX_NESTING} open brackets" in error_of(nested(MAX_NESTING - 1))
    assert "Nesting is too deep" in error_of(returning("(" * 100_000))


def test_long_chains_do_not_recurse():
    assert len(meaning(returning("-" * 2000 + "x" + " -> a" * 1500 + " + x" * 1500))[3]) == 3000
    aliases = " ".join(f"type A{n} = A{n + 1}" for n in range(1500)) + " type A1500 = 8\n"
    assert meaning(aliases + SOURCE.replace("= 8", "= A0")) == meaning(SOURCE)


def test_an_error_pickles():
    with pytest.raises(fs.Error) as caught:
        parse("network")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
