"""What `report` and `explore` write, and a notebook shows. test_page_in_browser.py has what the page then does."""

import itertools
import os
import re
import sys
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

import fusile as fs
from fusile.tools.cli import main
from fusile.tools.explorer import page, timing
from fusile.tools.explorer.layout import End, Shape, Wire, lay_out
from fusile.tools.explorer.listings import listings
from fusile.tools.explorer.marks import Marks

X = np.linspace(0.1, 2, 64 * 64, dtype=np.float32).reshape(64, 64)
OUTSIDE = r"\b(?:src|href)=\"(?!data:)|url\(|@import|fetch\("


@pytest.fixture(autouse=True)
def quick_timings(monkeypatch):
    monkeypatch.setattr("fusile.tools.benchmark._SECONDS", 0)
    monkeypatch.setattr(timing.limits, "other_work", lambda: 0)
    monkeypatch.setattr(timing, "_fma_peak", lambda: 1e11)
    monkeypatch.setattr(timing, "_bandwidth", lambda footprint: 1e10)


def twice(x, y):
    a = np.sqrt(x @ x)
    b = np.sqrt(y @ y)
    return a, b


def rooted(x):
    root = np.sqrt(x)
    return np.floor(root)


def flowing(x):
    y = fs.fori_loop(0, 5, lambda i, v: fs.cond(v.sum() > 0, np.sin, np.cos, v), x)
    return fs.while_loop(lambda v: v.max() > 1, lambda v: v / 2, y)


def rows_of(function, offset, found, marks):
    """By stage, the rows that a line of `function` lights."""
    line = marks.ids[__file__, function.__code__.co_firstlineno + offset]
    return {name: [row for row, mark in zip(*rows) if line in marks.lines[mark]] for name, rows in found.items()}


@pytest.mark.parametrize("target", ["cpu:avx2", "cpu:neon", "cuda:sm_90", "rocm:gfx942"])
def test_a_line_has_its_own_ops_in_every_stage(target):
    if not target.startswith("cpu"):
        pytest.importorskip("triton")
    program, marks = fs.jit(rooted).compile(fs.Spec((256,), "float32"), target=target), Marks()
    found = listings(program._compiled, marks)
    assert list(found) == list(program.stages)
    roots, floors = rows_of(rooted, 1, found, marks), rows_of(rooted, 2, found, marks)
    for name, listing in found.items():
        assert "sqrt" in "".join(roots[name]) and "sqrt" not in "".join(floors[name]), name
        assert re.search("floor|round|rint|cvt.rmi", "".join(floors[name])), name
        assert not re.search(r"\bloc\(|!dbg|\.loc\s|\.debug_|DILocation", "\n".join(listing.rows)), name
    for name in {"optimized", "fused", "tiled", "vector", "triton"}.intersection(found):
        assert found[name].rows == program.stages[name].strip().split("\n")
    if target.startswith("cpu"):
        plain = [row for row in program.stages["asm"].split("\n") if re.match(r"\t[a-z]", row)]
        assert [row for row in found["asm"].rows if re.match(r"\t[a-z]", row)] == plain


def test_code_that_two_kernels_share_belongs_to_the_lines_of_both():
    program, marks = fs.jit(twice).compile(X, X), Marks()
    assert len({kernel.name for kernel in program.kernels}) < len(program.kernels)
    found = listings(program._compiled, marks)
    for offset in (1, 2):
        assert all(any("sqrt" in row for row in rows) for rows in rows_of(twice, offset, found, marks).values())


def test_the_page_needs_nothing_else_and_changes_no_array(tmp_path):
    total = np.ones(64, np.float32)

    def update(x, rate):
        x[1:] *= rate
        total[:] += x.sum(axis=0)

    x = X.copy()[:, ::-1]
    program = fs.jit(update).compile(x, 0.5)
    for arguments, words in [((x, 0.5), "the given arguments"), ((), "made-up arguments")]:
        text = program.report(tmp_path / "page.html", *arguments).read_text("utf-8")
        assert words in text and "bandwidth, 10.0 GB/s" in text and "x[<span" in text
        assert not re.search(OUTSIDE, text) and __file__ not in text
    assert np.array_equal(x, X[:, ::-1]) and (total == 1).all() and os.listdir(tmp_path) == ["page.html"]
    with pytest.raises(TypeError, match="does not fit"):
        program.report(tmp_path / "page.html", x.astype(np.float64), 0.5)


def test_the_limit_that_binds_is_named():
    program = fs.jit(lambda a, b: (a @ a, b + 1)).compile(fs.Spec((128, 128), "float64"), X)
    assert {limit[1:] for limit in timing.time_program(program, (), {}).limits} == {
        ("FMA peak", 5e10),
        ("bandwidth", 1e10),
    }


@pytest.mark.parametrize(
    ("function", "argument", "target", "words"),
    [
        (rooted, fs.Spec(("B", 3), "float32"), "cpu", "made-up arguments, B = 960"),
        (rooted, fs.Spec((1 << 20, 1 << 20), "float32"), "cpu", "too large"),
        (flowing, X, "cpu", "Not timed: it has a while loop"),
        (lambda x: X[x + 64], np.array([-1]), "cpu", "made-up arguments fail a check"),
        (lambda x: x, X, "cpu", "no kernel"),
        (rooted, X, "triton-interpreter", "Not timed. The interpreter"),
    ],
)
def test_what_is_not_timed_says_why(function, argument, target, words):
    if target != "cpu":
        pytest.importorskip("triton")
    assert words in timing.time_program(fs.jit(function, target).compile(argument), (), {}).note


def test_a_failure_leaves_the_old_page(tmp_path, monkeypatch):
    program, path = fs.jit(rooted).compile(X), tmp_path / "page.html"
    path.write_text("old")
    for bad in (tmp_path / "missing" / "page.html", tmp_path):
        with pytest.raises(OSError, match="cannot be written") as raised:
            program.report(bad)
        assert isinstance(raised.value, fs.Error)
    with pytest.raises(TypeError, match="path of the page first"):
        program.report(X)
    monkeypatch.setattr(page, "listings", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        program.report(path)
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["page.html"]


def test_code_with_no_source_and_a_program_with_no_kernel(tmp_path):
    namespace = {}
    exec("def f(x):\n    return x + 1", namespace)
    assert "source is not available" in fs.jit(namespace["f"]).compile(X).report(tmp_path / "a").read_text("utf-8")
    assert "Nothing is computed" in fs.jit(lambda x: x.T).compile(X).report(tmp_path / "b").read_text("utf-8")


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "scaling.py").write_text("SECRET = 'hidden'\n\ndef scale(x, by):\n    return x * by\n")
    command = ["explore", "scaling.py:scale", "--arg", "float32[B,8]", "--arg", "0.5"]
    assert main(command) == main([*command, "--size", "B=4", "-o", "sized.html"]) == 0
    assert "Wrote scale.html" in capsys.readouterr().out
    symbolic, sized = ((tmp_path / name).read_text("utf-8") for name in ("scale.html", "sized.html"))
    assert "float32[B,8]" in symbolic and "float32[4,8]" in sized and "SECRET" not in sized
    assert main([*command, "-o", "missing/page.html"]) == 1 and "cannot be written" in capsys.readouterr().err


def test_a_notebook_gets_an_svg_that_clashes_with_no_other():
    key = '</text><script>"\x00&'
    svg = fs.jit(lambda data: flowing(data[key])).compile({key: X})._repr_svg_()
    root = ElementTree.fromstring(svg)
    texts = ["".join(element.itertext()) for element in root.iter() if element.tag.endswith("}text")]
    assert {"loop 5 turns", "while loop", "branch", "sin", "cos"} <= set(texts)
    assert any("</text><script>" in text for text in texts)
    assert not any("id" in element.attrib or element.tag.endswith("script") for element in root.iter())
    (style,) = (re.sub(r"/\*.*?\*/", "", element.text) for element in root.iter() if element.tag.endswith("style"))
    selectors = [part for rule in re.findall(r"([^{}]+)\{", style) for part in rule.split(",")]
    assert selectors and all(selector.strip().startswith(".fusile-graph") for selector in selectors)


@pytest.mark.parametrize("seed", range(5))
def test_a_layout_has_no_overlaps_and_its_edges_go_down(seed):
    rng = np.random.default_rng(seed)
    shapes = [Shape(*rng.uniform(20, 200, 2)) for _ in range(60)]
    wires = [
        Wire(End(shape), [End(shapes[later]) for later in set(rng.integers(number + 1, 60, 2))])
        for number, shape in enumerate(shapes[:-1])
    ]
    width, height = lay_out(shapes, wires, 10)
    assert all(-1e-6 <= a.x - a.width / 2 <= width - a.width + 1e-6 and a.y + a.height <= height for a in shapes)
    for a, b in itertools.combinations(shapes, 2):
        assert abs(a.x - b.x) >= (a.width + b.width) / 2 or a.y + a.height < b.y or b.y + b.height < a.y
    for wire in wires:
        assert all(upper[1] <= lower[1] for stroke in wire.strokes for upper, lower in itertools.pairwise(stroke))
        assert [stroke[-1] for stroke in wire.strokes[1:]] == [(end.x, end.shape.y) for end in wire.targets]
