"""Real MPI jobs of two processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

MPIEXEC = Path(sys.executable).with_name("mpiexec")
JOB = Path(__file__).with_name("job.py")

pytestmark = pytest.mark.skipif(not MPIEXEC.exists(), reason="needs the mpi extra")


def launch(name, folder, *runner):
    environment = {**os.environ, "PYTHONPATH": str(JOB.parents[3]), "FUSILE_THREADS": "1", "MPIEXEC_TIMEOUT": "240"}
    command = [MPIEXEC, "-n", "2", sys.executable, *runner, JOB, name]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)


def test_two_ranks_match_one_process(tmp_path):
    outcome = launch("agree", tmp_path, "-m", "mpi4py")  # Which ends the job if an assertion fails.
    assert outcome.returncode == 0 and outcome.stdout.count("agrees") == 2, outcome.stderr


@pytest.mark.parametrize(
    "name, message", [("fail", "the disk is gone"), ("differ", "The seed is 1 on rank 1, but 0 on rank 0")]
)
def test_a_rank_that_fails_ends_the_job(name, message, tmp_path):
    outcome = launch(name, tmp_path)
    assert outcome.returncode != 0 and "Rank 1 failed" in outcome.stderr and message in outcome.stderr
