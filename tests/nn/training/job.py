"""What each rank runs in test_ranks.py."""

import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import fusile as fs
from fusile import nn
from tests.nn.training.models import SGD, X, Y, batches, bits, centred, descend, fit_line, line, squared

COMM = MPI.COMM_WORLD


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def agree():
    # Batches of 7 have uneven shares, and the last, of 1, has an empty one.
    options = {"epochs": 2, "batch_size": 7, "validation": (X[:1], Y[:1])}
    start, path = nn.replace(centred(0), w=line().w + COMM.rank), Path(f"rank{COMM.rank}.safetensors")
    model, history = fit_line(model=start, comm=COMM, checkpoint=path, **options)
    assert all(other == (bits(model), dict(history)) for other in COMM.allgather((bits(model), dict(history))))
    assert path.exists() == (COMM.rank == 0)
    with fs.eager():
        alone, expected = fit_line(model=centred(0), **options)
    for name, array in nn.arrays(alone).items():
        close(nn.arrays(model)[name], array)
    close(list(history.values()), list(expected.values()))

    path.unlink(missing_ok=True)
    _, stopped = fit_line(model=start, comm=COMM, checkpoint=path, callback=lambda _: COMM.rank == 1, **options)
    assert stopped.epochs == 1
    assert bits(fit_line(model=start, comm=COMM, checkpoint=path, resume=True, **options)[0]) == bits(model)

    with fs.eager():
        first, second, third = batches()
        close(
            fit_line([first, third] if COMM.rank else [second], comm=COMM)[0].w, descend([(X[:16], Y[:16]), third])[0]
        )
        trainer = nn.Trainer(line(), loss=squared, optimizer=SGD, comm=COMM, precision="float16")
        with np.errstate(all="ignore"):
            trainer.step(X, Y * 100 if COMM.rank else line()(X))
        assert bits(trainer.model) == bits(line()) and trainer.state.loss_scale.value == 32768
        with pytest.raises(fs.Error, match="The loss is nan at step 1"):
            fit_line([(X, Y * np.nan if COMM.rank else Y)], comm=COMM)
    print(f"rank {COMM.rank} agrees")


def fail():
    def data():
        yield X, Y
        if COMM.rank == 1:
            raise OSError("the disk is gone")
        yield X, Y

    with fs.eager():
        fit_line(data, comm=COMM)


def differ():
    fit_line(comm=COMM, seed=COMM.rank)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
