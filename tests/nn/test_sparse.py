import re
import runpy
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from scipy import sparse

import fusile as fs
from fusile import nn
from tests.nn.layer_checks import close, normal

# Empty rows first, between and last; a repeated index; indices out of order; a stored zero; and column 3 unused.
DATA, INDICES, INDPTR = np.array([1, -2, 3, 0, 5, 6, 7.5]), [4, 0, 4, 2, 1, 0, 2], [0, 0, 3, 3, 4, 7, 7]
THEIRS = sparse.csr_array((DATA, INDICES, INDPTR), shape=(6, 5))
A, DENSE = nn.CSRMatrix(DATA, INDICES, INDPTR, (6, 5)), THEIRS.toarray()


def skewed(rows, columns, dtype=np.float64):
    rng = np.random.default_rng(rows)
    indptr = np.cumsum([0, *np.minimum(rng.zipf(1.7, rows) - 1, 3 * columns)])
    arrays = normal(indptr[-1], dtype=dtype), rng.integers(columns, size=indptr[-1]), indptr
    return sparse.csr_array(arrays, shape=(rows, columns))


def products(a, x, y):
    return a @ x, a @ x[:, 0], a.T @ y, y[:, 0] @ a


def test_products_are_scipys(target):
    x, y = normal(5, 3), normal(6, 3)
    for ours, theirs in zip(fs.jit(products)(A, x, y), products(THEIRS, x, y), strict=True):
        close(ours, theirs, 10)


def test_plain_and_eager_calls_and_batches():
    x = normal(2, 5, 5)
    close(A @ x, DENSE @ x, 10)
    with fs.eager():
        close(A @ x, DENSE @ x, 10)
        close(A(x), x @ DENSE.T, 10)
        close(x @ A.T, x @ DENSE.T, 10)
        close(A @ [1, 2, 3, 4, 5], DENSE @ [1, 2, 3, 4, 5])


def test_one_program_serves_any_batch_and_stores_no_terms():
    theirs = skewed(300, 200, np.float32)
    ours = nn.CSRMatrix.from_scipy(theirs)
    program = fs.jit(lambda a, x: a @ x).compile(ours, fs.Spec((200, "K"), "float32"))
    for columns in (0, 1, 19, 130):
        x = normal(200, columns, dtype=np.float32)
        np.testing.assert_allclose(program(ours, x), theirs @ x, rtol=1e-5, atol=1e-4)
    assert "fold_segments" in program.explain() and not re.search(rf"writes .*\[{theirs.nnz}\b", program.explain())


def test_gradients_are_the_dense_ones(target):
    x, g = normal(5, 3), normal(6, 3, seed=1)
    of_a, of_x = fs.jit(fs.grad(lambda a, x: ((a @ x) * g).sum(), (0, 1)))(A, x)
    close(of_a.data, (g @ x.T)[np.repeat(np.arange(6), np.diff(INDPTR)), INDICES], 10)
    close(of_x, DENSE.T @ g, 10)


def test_a_nan_reaches_only_the_rows_that_read_it():
    x = normal(5, 3)
    x[3], x[2, 0], x[0, 1] = np.nan, np.inf, np.nan
    np.testing.assert_allclose(A @ x, THEIRS @ x)
    assert not (A @ x)[[0, 2, 5]].any()


@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (3, 0), (0, 0)])
def test_no_entries(shape):
    a = nn.CSRMatrix([], [], [0] * (shape[0] + 1), shape)
    np.testing.assert_array_equal(a @ np.full((shape[1], 2), np.nan), np.zeros((shape[0], 2)), strict=True)
    np.testing.assert_array_equal(a.T.to_csr().to_dense(), np.zeros(shape[::-1]), strict=True)
    assert nn.CSRMatrix.from_dense(np.zeros(shape)).nnz == 0


@pytest.mark.parametrize("kind", [nn.CSRMatrix, nn.CSCMatrix])
def test_conversions(kind):
    names = [f"{form}_{sort}" for form in "csr csc coo bsr dia dok lil".split() for sort in ("array", "matrix")]
    for a in [kind.from_dense(DENSE), *(kind.from_scipy(getattr(sparse, name)(THEIRS.copy())) for name in names)]:
        for found in (a.to_dense(), a.to_scipy().toarray(), a.T.to_dense().T, a.T.T.to_dense()):
            np.testing.assert_array_equal(found, DENSE, strict=True)
    np.testing.assert_array_equal(A.T.to_csr().to_dense(), DENSE.T)


def test_it_shares_no_memory_with_scipy():
    theirs = THEIRS.copy()
    a = nn.CSRMatrix.from_scipy(theirs)
    theirs.sum_duplicates()
    a.to_scipy().sum_duplicates()
    np.testing.assert_array_equal(a.to_dense(), DENSE)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"indices": [4, 0, 5, 2, 1, 0, 2]}, "`indices` holds 5"),
        ({"indices": [4, 0, -1, 2, 1, 0, 2]}, "`indices` holds -1"),
        ({"indices": [4, 0, 2**32, 2, 1, 0, 2]}, "`indices` holds 4294967296"),
        ({"indices": INDICES[1:]}, "`indices` has 6"),
        ({"indices": DATA}, "`indices` must hold integers"),
        ({"indptr": INDPTR[1:]}, "`indptr` must have 7"),
        ({"indptr": [1, 1, 3, 3, 4, 7, 7]}, "`indptr` must start"),
        ({"indptr": np.array([0, 3, 2, 3, 4, 7, 7], np.uint8)}, "`indptr` must start"),
        ({"indptr": [0, 0, 3, 3, 4, 6, 6]}, "`indptr` must start"),
        ({"data": DATA[None]}, "`data` must have one axis"),
        ({"data": ["a"] * 7}, "`data` has the dtype"),
        ({"shape": 6}, "`shape`"),
        ({"shape": (6, -5)}, r"`shape\[1\]`"),
    ],
)
def test_a_bad_matrix_is_refused_by_name(changes, words):
    with pytest.raises(fs.Error, match=words):
        nn.CSRMatrix(**{"data": DATA, "indices": INDICES, "indptr": INDPTR, "shape": (6, 5)} | changes)


def test_misuses():
    for misuse, words in [
        (lambda: A @ np.ones(6), "takes 5 elements"),
        (lambda: np.ones(5) @ A, "takes 6 elements"),
        (lambda: A @ 2.0, "takes 5 elements"),
        (lambda: A @ A.T, "must be a dense array"),
        (lambda: nn.CSRMatrix.from_dense(THEIRS), "must be a dense array"),
        (lambda: nn.CSRMatrix.from_dense(DATA), "two axes"),
        (lambda: fs.jit(nn.CSRMatrix.from_dense)(DENSE), "outside fs.jit"),
        (lambda: nn.CSRMatrix.from_scipy(DENSE), "from_dense"),
        (lambda: nn.replace(A, data=DATA[:1]) @ normal(5, 3), "has 7 indices"),
        (lambda: nn.replace(A, indices=A.indices + 1) @ normal(5, 3), "`indices` holds 5"),
    ]:
        with pytest.raises(fs.Error, match=words):
            misuse()


def test_it_trains_and_saves(tmp_path):
    x, held = normal(64, 5), normal(8, 5, seed=1)
    start = nn.replace(A, data=np.zeros(7))
    assert list(nn.parameters(start)) == ["data"]
    model, _ = nn.fit(start, (x, x @ DENSE.T), loss=nn.mse, optimizer=fs.optim.SGD(1.0), epochs=20, batch_size=16)
    nn.save(model, tmp_path / "a.safetensors")
    other_pattern = nn.CSRMatrix(np.ones(7), [0] * 7, [0, 7, 7, 7, 7, 7, 7], (6, 5))
    np.testing.assert_allclose(nn.load(other_pattern, tmp_path / "a.safetensors")(held), held @ DENSE.T, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8, np.complex64, bool])
def test_dtypes(dtype, target):
    a, x = nn.replace(A, data=DATA.astype(dtype)), np.arange(10).reshape(5, 2).astype(dtype)
    expected = (a.to_dense() @ x).astype(dtype)
    np.testing.assert_array_equal(fs.jit(lambda a, x: a @ x)(a, x), expected, strict=True)


@pytest.mark.slow
def test_transforms_and_building_inside_a_function():
    x, stack = normal(5, 3), normal(4, 7)

    def product(data, indices, indptr):
        return nn.CSRMatrix(data, indices, indptr, (6, 5)).T.to_csr().T @ x

    expected = [sparse.csr_array((data, INDICES, INDPTR), shape=(6, 5)) @ x for data in stack]
    close(fs.vmap(lambda data: nn.replace(A, data=data) @ x)(stack), expected, 10)
    close(fs.vmap(product)(stack, np.tile(INDICES, (4, 1)), np.tile(INDPTR, (4, 1))), expected, 10)
    close(fs.jit(lambda a: a.to_dense())(A), DENSE)
    power = fs.jit(lambda a, x: fs.fori_loop(0, 3, lambda _, x: a.T @ (a @ x), x))(A, x)
    close(power, np.linalg.matrix_power(DENSE.T @ DENSE, 3) @ x, 1e6)
    close(fs.jvp(lambda x: A @ x, (x,), (x,))[1], DENSE @ x, 10)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_many_shapes_one_after_another():
    for rows, columns in [(1, 1), (1, 9), (9, 1), (2, 2), *((rows, 70 - rows) for rows in range(10, 60, 3))]:
        theirs, x, y = skewed(rows, columns), normal(columns, rows), normal(rows, 2)
        for found, expected in zip(products(nn.CSRMatrix.from_scipy(theirs), x, y), products(theirs, x, y)):
            close(found, expected, 100)


@pytest.mark.slow
def test_scipy_is_not_imported():
    code = "import sys, numpy, fusile; fusile.nn.CSRMatrix.from_dense(numpy.eye(3)); assert 'scipy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_example(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sparse.py"), run_name="__main__")
    without, with_edges = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert without < 65 and with_edges > 90 and (tmp_path / "sparse.png").exists()
