"""Take the README's picture of the explorer. `make screenshot` runs this."""

import tempfile
from pathlib import Path

from examples import explore
from tests.tools.browser import chromium

PICTURE = Path(__file__).parents[1] / "docs" / "explorer.png"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        report = explore.main(Path(folder, "page.html"))
        with chromium() as browser:
            page = browser.new_page(viewport={"width": 1440, "height": 890}, color_scheme="light")
            page.goto(report.as_uri())
            page.locator("#source .line", has_text="np.exp").click()
            page.get_by_role("tab", name="asm").click()
            page.locator("#listing[aria-busy=false] .lit").first.wait_for()
            page.keyboard.press("n")  # To the line's first rows, and then past the constants that it loads.
            page.keyboard.press("n")
            page.mouse.click(200, 500)  # On nothing, so that no control has the focus.
            page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
