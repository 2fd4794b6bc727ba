"""Make report.png: the top of t5-small's report, then its attention code and maps.

Run `python -m docs.images.picture` from the repository's root.
"""

import io
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright
from scipy.spatial import KDTree

import triptych

TEXT = "The cat sat on the mat because it was tired."

# Whole parts of the page are left out, and nothing in the others is changed.
EXCERPT = """
nav, footer, #modern, #the-model, #agreement, #code > :not(#attention), #maps > :not(#explorer),
.aliases, .sizes, .method, .help, #attention .notes ~ :is(.definition, .notes) { display: none; }
section { margin: 0; padding: 0; border: 0; }
header, article { margin-top: 0; padding-block: 30px 0; }
body { padding-bottom: 30px; }
"""


def photograph(page: Path, picture: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1440, "height": 900}, device_scale_factor=1.5)
        tab.goto(page.as_uri())
        tab.add_style_tag(content=EXCERPT)
        tab.locator(".map:visible tbody th").get_by_text("it", exact=True).dispatch_event("click")
        tab.locator(".strongest button", has_text="cat").first.dispatch_event("click")
        screenshot = Image.open(io.BytesIO(tab.screenshot(full_page=True))).convert("RGB")
    in_256_colours(screenshot).save(picture, optimize=True)


def in_256_colours(image: Image.Image) -> Image.Image:
    """Half for the commonest colours, which keeps flat areas exact, and half to cover the rest."""
    colours, places, counts = np.unique(
        np.reshape(image, (-1, 3)) @ [1 << 16, 1 << 8, 1], return_inverse=True, return_counts=True
    )
    rgb = colours[:, None] >> [16, 8, 0] & 255
    rest = np.reshape(image.quantize(128, Image.Quantize.MAXCOVERAGE).getpalette() or [], (-1, 3))
    palette = np.concatenate([rgb[np.argsort(-counts)[:128]], rest])
    nearest = KDTree(palette).query(rgb)[1].astype(np.uint8)
    result = Image.fromarray(nearest[places].reshape(image.height, image.width))
    result.putpalette(palette.astype(np.uint8).tobytes())
    return result


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        result = triptych.report("google-t5/t5-small", Path(folder, "page.html"), text=TEXT)
        photograph(result.path, Path(__file__).with_name("report.png"))
