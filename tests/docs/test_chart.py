from tests.bench import plot


def test_the_chart_shows_the_figures_of_its_page():
    drawn = plot.PAGE.with_suffix(".svg").read_text("utf-8")
    assert drawn == plot.chart(plot.documented()), "run python3 -m tests.bench.plot"
