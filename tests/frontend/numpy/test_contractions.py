import numpy as np
import pytest

import fusile as fs
from tests.oracle import DTYPES, check_misuses, check_table, sample

pytestmark = pytest.mark.usefixtures("target")

ARGUMENTS = {
    "a": sample((3, 4), np.float32),
    "b": sample((4, 5), np.float32, 1),
    "q": sample((4, 4), np.float32, 2),
    "t": sample((2, 3, 4), np.float32, 3),
    "v": sample(4, np.float32, 4),
    "i": sample((4, 2), np.int8, 5),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype):
    a, b = sample((3, 4), dtype), sample((4, 2), dtype, 1)
    check_table("a @ b\nnp.dot(a, b)\nnp.einsum('ij,jk', a, b)\nnp.outer(a, b[0])", errors=True, a=a, b=b)


def test_products():
    table = """
        a @ b, a @ v, v @ b, v @ v, t @ b, t @ v, v @ t.mT, t @ t.mT, t[:, None] @ t.mT, a @ i, a @ [1, 2, 3, 4]
        a[:, :0] @ b[:0], a[:0] @ b, a[:, :1] @ b[:1], np.matmul(a, b, dtype=np.float64), np.matmul(a, b, order="F")
        a @= q
        np.matmul(q, q, out=q.T)
        np.dot(a, b), a.dot(v), np.dot(t, t.mT), np.dot(v, v), np.dot(a, 2), np.dot(v[0], v[1]), np.dot(v, t.mT)
        np.dot(q, v, out=v)
        np.tensordot(t, a), np.tensordot(t, b, 1), np.tensordot(v, a, 0), np.tensordot(t, t, ((2, 0), (2, 0)))
        np.tensordot(a, b, (1, 0)), np.tensordot(v, v, 1), np.inner(t, a), np.inner(v, 2), np.vdot(a, t[0])
        np.outer(a, v), np.kron(a, i), np.kron(v, t), np.kron(2, v)
        np.vecdot(t, v), np.vecdot(t, a, axis=-2, keepdims=True)
        np.matvec(t, v), np.vecmat(a, b), np.linalg.outer(v, v), [np.linalg.matrix_power(q, n) for n in (0, 1, 3)]
        np.linalg.multi_dot([a, q, b]), np.linalg.multi_dot([v, q, v]), np.linalg.multi_dot([a, q, q, v])
    """
    check_table(table, layout=False, **ARGUMENTS)


def test_einsum():
    table = """
        np.einsum("ij,jk->ik", a, b), np.einsum("ij,jk", a, b)
        np.einsum("Bj,jA", a, b), np.einsum("bij, jk -> kbi", t, b)
        np.einsum("ij->ji", a), np.einsum("ii->i", q), np.einsum("ii", q), np.einsum("ij->", a), np.einsum("bij->j", t)
        np.einsum("i,i", v, v), np.einsum("i,j", v, v), np.einsum("ij,ij->ij", a, a), np.einsum("ij,kl->il", a, b)
        np.einsum("...j,jk", t, b), np.einsum("...j,...j->...", t, a)
        np.einsum("b...j,j->...b", t, v), np.einsum("i...", t)
        np.einsum("ij,ij->i", a[:, :1], a), np.einsum("ij,ij->ij", a[:1], a)
        np.einsum(",ij", 2, a), np.einsum("ii,ij", q, b)
        np.einsum("ij,jk,kl,l->i", a, q, q, v, optimize=True)
        np.einsum("i,i,i", v, v, v), np.einsum("j,k,ij->ijk", v, v, a)
        np.einsum("ab,bc,cd,de,ef,f", a, q, q, q, q, v), np.einsum("ij,jk", a, i), np.einsum("ij->i", i.T)
        np.einsum(a, [0, 1], b, [1, 2], [2, 0])
        np.einsum(t, [..., 1], v, [1]), np.einsum("ij,jk", a, b, dtype=np.float64)
        np.einsum("ij,j->i", q, v, out=v)
    """
    check_table(table, layout=False, **ARGUMENTS)


def test_einsum_takes_the_cheap_order():
    chain = fs.jit(lambda a, b, v: np.einsum("ij,jk,k->i", a, b, v))
    traced = chain.compile(np.ones((30, 40)), np.ones((40, 50)), np.ones(50)).stages["traced"]
    assert traced.count("fusile.contract") == 2 and "30x50" not in traced


def test_misuses():
    table = """
        a @ a
        a[:, :1] @ b
        a @ 2
        t @ np.stack([b] * 3)
        a @= b
        np.dot(a, a)
        np.dot(a, v, out=np.zeros(3))
        np.tensordot(a, b)
        np.inner(a, b)
        np.linalg.multi_dot([a, a, a])
        np.linalg.matrix_power(a, 2)
        np.einsum("ij,jk", a, a)
        np.einsum("ij,jk", a)
        np.einsum("ijk", a)
        np.einsum("ij->k", a)
        np.einsum("ij->ii", a)
        np.einsum("ii", a)
        np.einsum("i?", a)
        np.einsum("...j->j", a)
        np.einsum("ij->i", a, dtype=np.int8)
    """
    check_misuses(table, **ARGUMENTS)
