"""docs/functions.md lists exactly what is implemented."""

from fusile.frontend.arrays.dispatch import FUNCTIONS
from scripts.list_functions import MODULES, PAGE, REFUSED, page, supported


def test_the_page_is_up_to_date():
    assert PAGE.read_text("utf-8") == page(), "run `make docs`"


def test_no_registered_function_is_outside_the_listed_modules():
    listed = {entry for module in MODULES for entry in supported(module).values()}
    assert set(FUNCTIONS) - listed == set(REFUSED)
