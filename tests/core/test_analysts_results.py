"""Results from real pandas, polars, matplotlib and Pillow."""

import base64
import io

import pytest

from tests.core.test_calls import shown

pytestmark = [pytest.mark.anyio, pytest.mark.real]


async def test_a_series_keeps_its_labels_and_the_pattern_gets_its_values():
    table = pytest.importorskip("pandas").DataFrame({"city": ["Oslo", "北京"], "year": [1, 2], "v": [1.0, 2.0]})
    value, message, _ = await shown(table.groupby("city").v.mean())
    assert value == [1.0, 2.0] and message.text.endswith("city,v\nOslo,1.0\n北京,2.0")
    _, message, _ = await shown({"means": table.groupby(["city", "year"]).mean(), "n": 2})
    assert "city,year,v" in message.text and "Oslo,1,1.0" in message.text and '"n": 2' in message.text


@pytest.mark.parametrize("library", ["pandas", "polars"])
async def test_a_table_says_what_it_left_out(library):
    frame = pytest.importorskip(library).DataFrame
    _, message, _ = await shown(frame({f"c{n}": range(100) for n in range(30)}))
    assert "left out" not in message.text and "c29" in message.text and message.text.endswith(",99,99")
    _, message, _ = await shown(frame({f"c{n}": range(1000) for n in range(52)}))
    assert "The last 900 rows are left out. The last 2 columns are left out: c50,c51" in message.text
    _, message, _ = await shown(frame({"v": [7, 8]})["v"])
    assert message.text.startswith("A table of 2 rows") and message.text.endswith("8")


async def test_figures_axes_and_pictures_are_images():
    image = pytest.importorskip("PIL.Image")
    figure = pytest.importorskip("matplotlib.figure").Figure()
    axes = figure.subplots()
    value, message, result = await shown([figure, {"axes": axes, "picture": image.new("RGB", (3, 2))}])
    assert value[0] == "Figure(640x480)" and result._repr_html_().count("<img") == 3
    sizes = [image.open(io.BytesIO(base64.b64decode(each.data))).size for each in message.attachments]
    assert sizes[0] == sizes[1] and sizes[2] == (3, 2)
