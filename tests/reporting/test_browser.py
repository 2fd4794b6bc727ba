"""The page in headless Chromium, with the network off."""

import base64
from contextlib import contextmanager

import numpy as np
import pytest

from tests.reporting.chromium import chromium
from tests.reporting.support import TEXT

pytestmark = pytest.mark.browser

LAPTOP, PHONE = 1366, 360

# The contrast that WCAG defines, between each element's text and the card or page behind it.
LOWEST_CONTRAST = """() => {
  const light = (colour) => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map((x) => x / 255)
      .map((x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const texts = document.querySelectorAll("h1, p, .impl, .good, .source code, .source span");
  return Math.min(...[...texts].map((text) => {
    const behind = text.closest(".notes, .findings, .triptych, .card, .panel, body");
    const ratio = light(getComputedStyle(text).color)
      / light(getComputedStyle(behind).backgroundColor);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.fixture(scope="module")
def visit(full_report):
    """Open the page. On leaving, it must have raised no error or dialog, and fetched nothing."""
    url = full_report.path.as_uri()
    with chromium() as browser:

        @contextmanager
        def visit(width, **options):
            tab = browser.new_page(
                viewport={"width": width, "height": 800}, offline=True, **options
            )
            events = []
            for event in ("pageerror", "console", "dialog"):
                tab.on(event, lambda what: events.append(what))
            tab.on("request", lambda request: events.append(request.url))
            tab.goto(url)
            yield tab
            tab.close()
            assert events == [url]

        yield visit


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("width", [LAPTOP, 900, PHONE])
def test_the_page_fits_the_screen_and_its_text_stands_out(visit, width, scheme):
    with visit(width, color_scheme=scheme) as tab:
        tab.evaluate("document.querySelectorAll('details').forEach((x) => (x.open = true))")
        assert tab.evaluate("document.documentElement.scrollWidth") == width
        assert tab.evaluate(LOWEST_CONTRAST) >= 4.5
        paper = tab.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (int(paper) < 128) == (scheme == "dark")


def test_a_laptop_shows_three_columns_that_stay_level(visit):
    with visit(LAPTOP) as tab:
        lines = tab.locator("#attention .source code", has_text="weights = masked_softmax")
        first, second, third = (line.bounding_box() for line in lines.all())
        assert first["y"] == second["y"] == third["y"]
        assert first["x"] + first["width"] <= second["x"] < third["x"]


def test_a_phone_shows_the_source_whose_name_is_tapped(visit):
    with visit(PHONE) as tab:
        places = tab.locator("#masks .place:visible")
        assert {x.split(":")[0] for x in places.all_inner_texts()} == {"impl_torch/masks.py"}
        tab.locator("#masks").get_by_role("button", name="Flax").click()
        assert {x.split(":")[0] for x in places.all_inner_texts()} == {"impl_flax/masks.py"}


def test_without_scripts_a_phone_shows_all_three(visit):
    with visit(PHONE, java_script_enabled=False) as tab:
        assert tab.locator("#masks .definition").first.locator(".source:visible").count() == 3
        assert tab.locator(".map table:visible").count() == 3


def test_equations_are_typeset(visit):
    with visit(LAPTOP) as tab:
        above, below = (x.bounding_box() for x in tab.locator("#attention mfrac > *").all())
        assert above["y"] + above["height"] < below["y"]


def test_choosing_a_head_draws_its_weights(visit):
    with visit(LAPTOP) as tab:
        tab.get_by_role("button", name="Decoder to encoder").click()
        maps = tab.locator(".maps:visible")
        maps.get_by_title("layer 1, head 2").click()
        assert maps.locator("h4").inner_text() == "Decoder to encoder: layer 1, head 2"
        stored = np.frombuffer(base64.b64decode(maps.get_attribute("data-levels")), np.uint8)
        expected = stored.reshape(2, 4, -1)[1, 2] / 255
        cells = maps.locator("tbody td")
        shades = cells.evaluate_all("(cells) => cells.map((x) => +x.style.getPropertyValue('--w'))")
        assert np.square(shades) == pytest.approx(expected)
        cells.nth(1).hover()
        reading = f"“</s>” gives “猫 1/3” a weight of {expected[1]:.2f}"
        assert maps.locator(".reading").inner_text() == reading


def test_chinese_is_drawn_with_a_font_that_has_it(visit):
    with visit(LAPTOP) as tab:
        quote = tab.locator("q")
        assert quote.inner_text() == TEXT
        pictures = set()
        for character in "猫狗":  # with no such font, both would be the same empty box
            quote.evaluate("(q, text) => (q.textContent = text)", character)
            pictures.add(quote.screenshot())
        assert len(pictures) == 2, "install a font with Chinese, such as fonts-noto-cjk"
