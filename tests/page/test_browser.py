"""The page in headless Chromium, with the network off."""

from contextlib import contextmanager

import numpy as np
import pytest

from tests.page.chromium import chromium
from tests.page.support import TEXT, decode_weights
from triptych.page.excerpts import find_excerpt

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
        nav = tab.locator("nav").bounding_box()
        for link in (x.bounding_box() for x in tab.locator("nav a:visible").all()):
            assert 0 <= link["x"] <= width - link["width"]
            assert 0 <= link["y"] <= nav["height"] - link["height"]
        assert tab.evaluate(LOWEST_CONTRAST) >= 4.5
        paper = tab.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (int(paper) < 128) == (scheme == "dark")


def test_a_laptop_shows_three_columns_that_stay_level(visit):
    with visit(LAPTOP) as tab:
        lines = tab.locator("#attention .source code", has_text="weights = softmax")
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
        expected = decode_weights(maps.get_attribute("data-levels")).reshape(2, 4, -1)[1, 2]
        cells = maps.locator("tbody td")
        shades = cells.evaluate_all("(cells) => cells.map((x) => +x.style.getPropertyValue('--w'))")
        assert np.square(shades) == pytest.approx(expected)
        cells.nth(1).hover()
        words, _, weight = maps.locator(".reading").inner_text().rpartition(" ")
        assert words == "In layer 1, head 2, “</s>” gives “猫 1/3” a weight of"
        assert float(weight[:-1]) == pytest.approx(expected[1], rel=0.05)


def test_arrow_keys_move_between_heads_and_cells_and_only_a_hidden_key_reads_zero(visit):
    with visit(LAPTOP) as tab:
        tab.get_by_role("button", name="Decoder", exact=True).click()
        reading = tab.locator(".reading:visible")
        for key in ("Tab", "Tab", "ArrowRight", "ArrowDown", "Tab", "ArrowRight"):
            tab.keyboard.press(key)
        assert reading.inner_text().startswith("In layer 1, head 1, “</s>” gives “<s>”")
        assert reading.inner_text().endswith("exactly 0.")
        for key in ("ArrowDown", "Shift+ArrowUp"):
            tab.keyboard.press(key)
        assert reading.inner_text().startswith("In layer 0, head 1, “<s>” gives “<s>”")
        assert float(reading.inner_text().split()[-1][:-1]) > 0


def test_a_tapped_cell_is_read_on_a_phones_screen(visit):
    with visit(PHONE, has_touch=True) as tab:
        tab.locator(".maps:visible tbody tr").last.locator("td").first.tap()
        reading = tab.locator(".reading:visible")
        assert "“</s>” gives “<s>”" in reading.inner_text()
        assert 0 < reading.bounding_box()["y"] < 750


def test_a_click_pins_a_cell_while_the_heads_change_and_a_second_lets_it_go(visit):
    with visit(LAPTOP) as tab:
        maps = tab.locator(".maps:visible")
        cells, reading = maps.locator("tbody td"), maps.locator(".reading")
        cells.nth(1).click()
        cells.nth(2).hover()
        maps.get_by_title("layer 1, head 2").click()
        assert reading.inner_text().startswith("In layer 1, head 2, “<s>” gives “猫 1/3”")
        cells.nth(1).click()
        cells.nth(2).hover()
        assert "gives “猫 2/3”" in reading.inner_text()


def test_a_word_lists_the_heads_where_it_attends_most_apart_from_the_first_token(visit):
    with visit(LAPTOP) as tab:
        maps = tab.locator(".maps:visible")
        words = maps.locator("tbody th")
        weights = decode_weights(maps.get_attribute("data-levels")).reshape(8, words.count(), -1)
        strongest = np.argsort(-weights[:, 2, 1:].max(axis=1), stable=True)[:5]
        words.nth(2).click()
        listed = maps.locator(".strongest button")
        heads = [text.partition(":")[0] for text in listed.all_inner_texts()]
        assert heads == [f"layer {n // 4}, head {n % 4}" for n in strongest]
        listed.nth(1).click()
        assert maps.locator(".reading").inner_text().startswith(f"In {heads[1]}, “猫 2/3” gives")


def test_on_a_phone_a_tapped_head_and_its_map_share_the_screen(visit):
    with visit(PHONE, has_touch=True) as tab:
        maps = tab.locator(".maps:visible")
        maps.locator(".overview").evaluate("(x) => (x.style.gridAutoRows = '600px')")  # many layers
        maps.get_by_title("layer 0, head 1").tap()
        head, table = maps.get_by_title("layer 0, head 1"), maps.locator("table")
        assert table.bounding_box()["y"] - head.bounding_box()["y"] < 300
        assert 0 < table.bounding_box()["y"] < 500


def test_copying_gives_one_frameworks_code_with_its_blank_lines(visit):
    with visit(LAPTOP, permissions=["clipboard-read", "clipboard-write"]) as tab:
        names = "layers.FeedForward", "layers.ACTIVATIONS"
        first, second = (find_excerpt("flax", name).source for name in names)
        tab.get_by_label("Copy Flax's FeedForward").click()
        assert tab.evaluate("navigator.clipboard.readText()") == f"{first}\n"

        lines = tab.locator("#feed-forward .source.flax code")
        lines.first.evaluate("(line) => line.scrollIntoView({ block: 'center' })")
        lines.first.hover(position={"x": 2, "y": 5})
        tab.mouse.down()
        lines.nth(1).hover()  # Chromium selects nothing if the page scrolls before the first move
        lines.nth(f"{first}\n{second}".count("\n")).hover(position={"x": 200, "y": 5})
        tab.mouse.up()
        tab.keyboard.press("Control+C")
        copied = tab.evaluate("navigator.clipboard.readText()")
        assert copied.startswith(first)
        assert copied.removeprefix(first).strip() == second


def test_code_is_monospaced_without_any_of_the_named_fonts(visit):
    with visit(LAPTOP) as tab:
        widths = tab.evaluate("""() => {
          const fonts = getComputedStyle(document.querySelector(".source code")).fontFamily;
          const pen = document.createElement("canvas").getContext("2d");
          pen.font = `13px ${fonts.replace(/"Liberation Mono",|Menlo,|Consolas,/g, "")}`;
          return ["i", "W"].map((letter) => pen.measureText(letter).width);
        }""")
        assert widths[0] == widths[1]


def test_chinese_is_drawn_with_a_font_that_has_it(visit):
    with visit(LAPTOP) as tab:
        quote = tab.locator("q")
        assert quote.inner_text() == TEXT
        pictures = set()
        for character in "猫狗":  # with no such font, both would be the same empty box
            quote.evaluate("(q, text) => (q.textContent = text)", character)
            pictures.add(quote.screenshot())
        assert len(pictures) == 2, "install a font with Chinese, such as fonts-noto-cjk"
