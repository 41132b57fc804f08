"""Running checks in other processes, so that a crash or a hang is one more outcome."""

import faulthandler
import gc
import multiprocessing
import signal
import traceback
from typing import NamedTuple

from tests.fuzz.reference import Mismatch
from tests.fuzz.refusals import Refusal
from tests.fuzz.rules import Unfit


class Verdict(NamedTuple):
    outcome: str
    """`agreed`, `refused`, `unfit` or `failed`."""
    kind: str = ""
    detail: str = ""
    target: str | None = None


def judge(check, *arguments):
    try:
        check(*arguments)
    except Unfit:
        return Verdict("unfit")
    except Refusal as refusal:
        return Verdict("refused", str(refusal))
    except Mismatch as mismatch:
        return Verdict("failed", mismatch.kind, str(mismatch), mismatch.target)
    except Exception as error:
        return Verdict("failed", type(error).__name__, traceback.format_exc())
    return Verdict("agreed")


class Worker:
    """A forked process that judges one job at a time. It is replaced if it dies."""

    def __init__(self, seconds):
        self._seconds, self._process = seconds, None

    def send(self, check, *arguments):
        if self._process is None:
            self.connection, theirs = multiprocessing.Pipe()
            self._process = multiprocessing.get_context("fork").Process(target=self._serve, args=[theirs], daemon=True)
            self._process.start()
            theirs.close()
        self.connection.send((check, *arguments))

    def receive(self):
        try:
            return self.connection.recv()
        except EOFError:
            self._process.join()
            code, self._process = self._process.exitcode, None
        if code == -signal.SIGALRM:
            return Verdict("failed", "hang", f"hang: no answer in {self._seconds} s")
        return Verdict("failed", "crash", f"crash: {signal.strsignal(-code) if code < 0 else f'status {code}'}")

    def _serve(self, connection):
        self.connection.close()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        faulthandler.enable()
        faulthandler.register(signal.SIGALRM, chain=True)
        gc.freeze()
        gc.set_threshold(50_000)
        while True:
            try:
                job = connection.recv()
            except EOFError:
                return
            signal.alarm(self._seconds)
            verdict = judge(*job)
            signal.alarm(0)
            connection.send(verdict)
