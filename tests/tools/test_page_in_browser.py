"""The explorer's page in Chromium. `make test-browser` runs these."""

import contextlib
import importlib
import re
import sys

import numpy as np
import pytest

import fusile as fs
from fusile.tools.arguments import load_function
from fusile.tools.explorer import page as page_module
from tests.tools.browser import chromium

pytestmark = pytest.mark.browser

ATTACK = """</script><img src=x onerror="window.ran=1"><!-- ${data} ' &amp;"""
HELPER = "root <b>&'\"" + "é.py"
FILES = {
    HELPER: "import numpy as np\n\ndef root(x):\n    return np.sqrt(x)\n",
    "model.py": f"""import runpy
import numpy as np
import fusile as fs

root = runpy.run_path(__file__.replace("model.py", {HELPER!r}))["root"]

def model(data, w):
    (x,) = data.values()  # {ATTACK}
    h = root(x) @ w
    h = fs.fori_loop(0, 3, lambda i, v: v * 0.5 + 1, h)
    return np.floor(h).sum(axis=1)
""",
}
X = np.linspace(0.1, 2, 64 * 64, dtype=np.float32).reshape(64, 64)


@pytest.fixture(scope="module")
def expect():
    """Each expectation waits until it holds, so a slow machine only takes longer."""
    expect = importlib.import_module("playwright.sync_api").expect
    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for name, text in FILES.items():
        (folder / name).write_text(text, "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        return fs.jit(load_function(f"{folder / 'model.py'}:model"))


@pytest.fixture(scope="module")
def report(model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page_module, "_MOST_PLAIN_BYTES", 20_000)  # So that the last stages are compressed.
        return model.compile({ATTACK: X}, X).report(tmp_path_factory.mktemp("page") / "page.html")


@contextlib.contextmanager
def opened(browser, path):
    page, troubles = browser.new_page(viewport={"width": 1440, "height": 900}, color_scheme="light"), []
    page.on("pageerror", troubles.append)
    page.on("request", lambda request: request.url.startswith((path.as_uri(), "data:")) or troubles.append(request.url))
    page.goto(path.as_uri())
    page.locator("#listing[aria-busy=false]").wait_for()
    yield page
    page.close()
    assert troubles == []


@pytest.fixture(scope="module")
def shared_page(browser, report):
    with opened(browser, report) as page:
        yield page


@pytest.fixture
def page(shared_page):
    shared_page.reload()
    shared_page.locator("#listing[aria-busy=false]").wait_for()
    return shared_page


def line(page, text):
    return page.locator("#source .line", has_text=text)


def follow_the_root(page, expect, stages):
    line(page, "np.sqrt").click()
    page.keyboard.press("o")
    expect(page.get_by_role("tab")).to_have_count(len(stages))
    for stage in stages:
        page.locator(f"#stage-{stage}").click()
        listing = page.locator(f"#listing[aria-busy=false][aria-labelledby=stage-{stage}]")
        expect(listing.locator(".lit", has_text="sqrt").first).to_be_attached()
        assert not re.search("floor|vround", listing.inner_text()), stage


def test_a_line_lights_its_ops_in_every_stage_and_pane(page, expect, model):
    follow_the_root(page, expect, list(model.compile({ATTACK: X}, X).stages))
    expect(page.locator("#graph .op.lit > text")).to_have_text(["sqrt"])
    expect(page.locator("#kernels tr.lit")).to_have_count(1)
    expect(page.locator("#kernels tbody tr").first).to_contain_text(re.compile(r"s.*%(bandwidth|FMA peak)"))
    expect(page.locator("#graph .loop > text")).to_have_text("loop 3 turns")
    line(page, "root(x) @ w").click()
    expect(page.locator("#graph .op.lit > text")).to_contain_text(["sqrt", "contract"])


def test_an_op_or_a_kernel_lights_its_line(page, expect):
    lit = page.locator("#source .lit")
    page.locator("#listing .line", has_text="fusile.floor").dispatch_event("click")
    expect(lit).to_contain_text(["np.floor"])
    page.locator("#graph .op", has_text="sqrt").click()
    expect(lit).to_contain_text(["np.sqrt"])
    expect(lit).to_have_count(1)
    page.locator("#kernels td.reduction").last.click()
    expect(lit).to_contain_text(["np.floor"])
    expect(page.locator("#graph .kernel.cursor")).to_contain_text("reduction")


def test_the_keyboard_is_enough(page, expect):
    page.locator("#source").focus()
    page.keyboard.press("End")
    expect(page.locator("#source [aria-selected=true]")).to_contain_text(["np.sqrt"])
    page.keyboard.press("ArrowUp")
    expect(page.locator("#source .lit")).to_contain_text(["np.floor"])
    for key in "]]]]]":
        page.keyboard.press(key)
    listing = page.locator("#listing[aria-busy=false][aria-labelledby=stage-asm]")
    expect(listing.locator(".lit").first).to_be_attached()
    rows = int(page.locator("#position").inner_text().split()[2].replace(",", ""))
    assert listing.locator(".line").count() < 200 < rows
    page.keyboard.press("/")
    page.keyboard.type("sqrt")
    expect(listing.locator(".cursor")).to_contain_text("sqrt")
    for key in ("Escape", "Escape", "g", "e"):
        page.keyboard.press(key)
    expect(page.locator(".line.lit")).to_have_count(0)
    expect(page.locator("#graph .op")).to_have_count(0)
    expect(page.locator("#explanation")).to_be_visible()
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.keyboard.press("t")
    expect(page.locator("body")).not_to_have_css("background-color", "rgb(255, 255, 255)")


def test_the_users_text_stays_text(page, expect):
    expect(line(page, "data.values")).to_contain_text(ATTACK)
    expect(page.locator("h1")).to_contain_text("</script><img src=x")
    expect(page.locator("#source h3")).to_have_text(["model.py", HELPER])
    assert HELPER in page.locator("#explanation").text_content()
    assert page.evaluate("[window.ran ?? 0, document.images.length, document.scripts.length]") == [0, 0, 2]


def test_a_gpu_program_from_specs(browser, expect, model, tmp_path):
    pytest.importorskip("triton")
    program = fs.jit(model._function.__globals__["root"]).compile(fs.Spec(("B", 64), "float32"), target="cuda:sm_90")
    with opened(browser, program.report(tmp_path / "page.html")) as page:
        follow_the_root(page, expect, list(program.stages))
        expect(page.locator("#timing")).to_contain_text(re.compile("Not timed|GPU are not measured"))
