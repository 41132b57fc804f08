import ctypes

import pytest

from fusile.backends.cpu import runtime


@pytest.fixture
def pool():
    """The pool, emptied and held to 64 MiB."""

    class Pool:
        acquire = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(runtime.address("fusile_acquire"))
        release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(runtime.address("fusile_release"))
        limit = ctypes.c_int64.from_address(runtime.address("fusile_retain_limit"))
        retained = ctypes.c_int64.from_address(runtime.address("fusile_retained"))

    usual, Pool.limit.value = Pool.limit.value, 1280
    Pool.release(Pool.acquire(1))
    Pool.limit.value = 64 << 20
    yield Pool
    Pool.limit.value = usual


def test_blocks_are_aligned_and_apart(pool):
    sizes = [0, 1, *[(quarters << shift) + extra for shift in range(8, 21) for quarters in (4, 7) for extra in (0, 1)]]
    for _ in range(2):
        blocks = sorted((pool.acquire(size), size) for size in sizes)
        assert all(start % 64 == 0 for start, _ in blocks)
        assert all(start + size <= following for (start, size), (following, _) in zip(blocks, blocks[1:]))
        for start, size in blocks:
            ctypes.memset(start, 255, size)
            pool.release(start)


def test_a_block_comes_back_with_its_pages(pool):
    block = pool.acquire(5_000_000)
    ctypes.memset(block, 7, 5_000_000)
    pool.release(block)
    again = pool.acquire(4_900_000)
    assert again == block and ctypes.string_at(again + 4_000_000, 1) == b"\7"
    pool.release(again)


def test_what_is_kept_is_capped_and_follows_the_sizes_in_use(pool):
    for size in (1 << 20, 3 << 20, 10 << 20, 100 << 20):
        for block in [pool.acquire(size) for _ in range(40 if size < 10 << 20 else 2)]:
            pool.release(block)
            assert 0 < pool.retained.value <= pool.limit.value
    kept, block = pool.retained.value, pool.acquire(10 << 20)
    assert pool.retained.value == kept - (10 << 20)
    pool.release(block)


@pytest.mark.parametrize("size", [-1, -(2**63), 2**63 - 1, 2**50])
def test_an_impossible_size_gives_null(pool, size):
    assert pool.acquire(size) is None
    pool.release(None)
