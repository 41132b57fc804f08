"""Exports in C and C++ programs."""

import contextlib
import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from tests.backends.cpu.standalone.hosting import tool, valgrind

HERE = Path(__file__).parent
STRICT = "-Wall", "-Wextra", "-pedantic", "-Werror"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pick(table, ids, λ, new):
    """Ends a comment */ and starts one /* with a trigraph ??/"""
    rows = table[ids] / (1 / λ) if new else table[ids]
    return {"*/ rows": rows.T, "class": rows.sum()}


def gram(x):
    return np.outer(x, x).cumsum(0)[x, x].sum()


def export_all(folder, cpu=None):
    specs = fs.Spec(("N", 2), "float32"), fs.Spec(("B",), "int32")
    fs.jit(pick).compile(*specs, 0.5, True).export(folder / "pick", cpu=cpu)
    fs.jit(gram).compile(fs.Spec(("N",), "int8")).export(folder / "gram", cpu=cpu)
    return [HERE / "statuses.c", f"-I{folder}/pick", f"-I{folder}/gram", folder / "pick/pick.o", folder / "gram/gram.o"]


@pytest.fixture(scope="module")
def statuses(tmp_path_factory):
    folder, compiler = tmp_path_factory.mktemp("statuses"), tool("gcc")
    run(compiler, "-std=c99", *STRICT, *export_all(folder), "-lm", "-pthread", "-o", folder / "host")
    return folder / "host"


def test_each_status_and_its_message(statuses):
    line = pick.__code__.co_firstlineno + 2
    where = f"{__file__}:{line}"
    assert run(statuses).splitlines() == [
        "0 success",
        "1 `ids` is null.",
        "1 `result_class` is null.",
        "1 `parameters` is null.",
        "2 The size B is -1, which is negative.",
        "2 The sizes are so large that an array's bytes overflow.",
        f"3 This program was compiled on an assumption that does not hold here: a condition is True at {where}. "
        "It depends on `new`.",
        f"3 Arithmetic on Python scalars failed at {where}: division by zero.",
        f"4 test_hosts.py:{line}: index 3 is out of bounds for axis 0 with size N",
        "5 There is not enough memory for this function's results and intermediate arrays.",
        "7 `result_rows`, which is written, overlaps `table`.",
        "99 no exported function returns this status",
    ]


def test_the_header_is_cpp_too(statuses):
    source = (
        '#include <complex>\n#include "pick/pick.h"\n#include "pick/pick.h"\nint main() { return !pick_message(0); }'
    )
    link = "-Lpick", "-lpick", f"-Wl,-rpath,{statuses.parent}/pick", "-o", "cpp"
    run(tool("g++"), *STRICT, "-xc++", "-", *link, input=source, cwd=statuses.parent)
    run(statuses.with_name("cpp"))


@pytest.mark.slow
def test_under_valgrind(tmp_path):
    cpu = "avx2" if platform.machine() == "x86_64" else None
    run(tool("gcc"), *export_all(tmp_path, cpu), "-lm", "-pthread", "-o", tmp_path / "host")
    assert "0 success" in run(*valgrind(), "--errors-for-leak-kinds=all", "--show-leak-kinds=all", tmp_path / "host")


@pytest.mark.slow
def test_on_arm(tmp_path, statuses):
    compiler, emulator = tool("aarch64-linux-gnu-gcc"), tool("qemu-aarch64")
    run(compiler, *export_all(tmp_path, "neon"), "-static", "-lm", "-pthread", "-o", tmp_path / "host")
    assert run(emulator, tmp_path / "host") == run(statuses)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs an instruction set that x86-64 may lack")
def test_an_unsuitable_cpu_is_an_error(tmp_path):
    tool("cc")
    program = fs.jit(np.negative).compile(np.ones(40))
    if "avx512vl" in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU has every instruction set")
    with pytest.raises(fs.Error, match="This CPU lacks avx512"):
        fs.load_export(program.export(tmp_path, cpu="avx512"))(np.ones(40))


def test_the_example_in_the_docs(tmp_path):
    page, compiler = (HERE.parents[2] / "docs/export.md").read_text("utf-8"), tool("gcc")
    script, source = (re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("python", "c"))
    with contextlib.chdir(tmp_path):
        exec(script, {"__name__": "example"})
        Path("train.c").write_text(source)
        run(compiler, "-std=c99", *STRICT, *re.search(r"^cc (.*?)  #", page, re.MULTILINE)[1].split())
        assert run("./train") == "w = 2.00, -1.00\n"


def test_a_model_trains_from_c_as_it_does_in_python(tmp_path):
    compiler, optimizer = tool("gcc"), fs.optim.AdamW(0.02)

    @fs.jit(donate=("model", "state"))
    def step(model, state, x, y):
        loss, gradients = fs.value_and_grad(lambda model: fs.nn.cross_entropy(model(x), y))(model)
        return *optimizer.update(model, gradients, state), loss

    model = fs.nn.MLP([3, 8, 2], activation=fs.nn.relu, key=fs.random.key(0))
    state, x = optimizer.init(model), np.random.default_rng(0).standard_normal((16, 3), np.float32)
    y = (x[:, 0] > x[:, 1]).astype(np.int32)
    program = step.compile(model, state, fs.Spec(("B", 3), "float32"), fs.Spec(("B",), "int32"))
    loaded = fs.load_export(program.export(tmp_path / "out"))

    passed = loaded._binder.parts((model, state, x, y), {})
    types = {"float32": "float", "int32": "int32_t", "int64": "int64_t"}
    arrays = [passed[parameter.path] for parameter in loaded._inputs]
    source = '#include <stdio.h>\n#include "step.h"\n'
    for number, array in enumerate(arrays):
        source += f"{types[array.dtype.name]} a{number}[] = {{{', '.join(map(str, array.ravel().tolist()))}}};\n"
    call = f"step({''.join(f'a{number}, ' for number in range(len(arrays)))}&loss, 16)"
    source += f'int main(void) {{ float loss; for (int n = 0; n < 40 && !{call}; n++) printf("%a\\n", loss); }}'
    run(compiler, *STRICT, "-Iout", "out/step.o", "-xc", "-", "-lm", "-pthread", input=source, cwd=tmp_path)

    losses, trained = [], fs.tree.map(np.copy, (model, state))
    for _ in range(40):
        model, state, loss = program(model, state, x, y)
        *trained, same = loaded(*trained, x, y)
        assert same == loss
        losses.append(float(loss))
    assert [*map(float.fromhex, run(tmp_path / "a.out").split())] == losses and losses[-1] < losses[0] / 4
    np.testing.assert_array_equal(trained[0](x), model(x))
