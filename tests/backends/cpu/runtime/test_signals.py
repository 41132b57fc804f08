import signal
import subprocess
import sys
from pathlib import Path

CHILD = """
import signal
import numpy as np
from fusile.backends.compile import Compiled, resolve_target
from fusile.dialects.builder import new_module
from fusile.dialects.context import workspace
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.types import INT64, TensorType

def endless(kind, length):
    with workspace():
        module, type_ = new_module(), TensorType((length,), INT64)
        b = FlowBuilder(module)
        x, goes_on = b.argument(type_), b.argument(TensorType((), np.dtype(bool)))
        body = b.body([type_], lambda x: [b.op("add", x, b.op("constant", value=np.int64(1), shape=(length,)))])
        test = b.body([type_], lambda x: [goes_on])
        b.finish(b.while_([x], test, body) if kind == "while" else b.scan(2**62, [x], [], body), {0: 0})
        return Compiled(module, resolve_target("cpu")).launch

def announce(*_):
    # It runs in the middle of the loop, which goes on. Only then does the parent send its signal.
    print("looping", flush=True) if x[0] else signal.setitimer(signal.ITIMER_REAL, 0.02)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGALRM, announce)
for kind, length in [("while", 1), ("scan", 1), ("while", 1 << 22)]:
    launch, x = endless(kind, length), np.zeros(length, np.int64)
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    try:
        launch(x, True)
    except KeyboardInterrupt:
        print("interrupted", launch(x, False) if kind == "while" else (), flush=True)
"""


def test_ctrl_c_ends_a_loop_and_other_handlers_let_it_go_on():
    # The alarm is taken, so a child that hangs is ended by its limit on processor time.
    source = f"import resource; resource.setrlimit(resource.RLIMIT_CPU, (300, 300)){CHILD}"
    root = Path(__file__).parents[4]
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, text=True, cwd=root) as child:
        try:
            for _ in range(3):
                assert child.stdout.readline() == "looping\n"
                child.send_signal(signal.SIGINT)
                assert child.stdout.readline() == "interrupted ()\n"
            assert child.wait(60) == 0
        finally:
            child.kill()
