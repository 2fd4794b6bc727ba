from rich.console import Group
from rich.table import Table
from rich.text import Text

import triptych
from benchmarks.faulty_ports import port
from tests.page.support import MARKUP, parse, rows_of
from triptych.system.display import to_html


def test_a_count_displays_as_tables():
    assert ["total", "63,082,496"] in [[row[0], row[-1]] for row in rows_of(triptych.count("base"))]


def test_a_diagnosis_displays_its_causes_as_tables():
    fields = dict(rows_of(triptych.check(port("silu", "unscaled scores"))))
    assert "sqrt(d_head)" in fields["fix"]
    assert "--set activation=silu" in fields["activation"]


def test_text_stays_text_in_every_part_of_a_table():
    table = Table(MARKUP, title=MARKUP, caption=MARKUP)
    table.add_row(Text(MARKUP, style="bold red"))
    document = parse(to_html(Group(Text(MARKUP), table)))
    assert document.text == MARKUP * 5
    assert "font-weight: bold" in document.one("td").one("span").attributes["style"]
