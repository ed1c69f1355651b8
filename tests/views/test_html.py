import base64
import re
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reports
from conformance._core.results import MapPicture, NumberLinePicture
from reports import _pictures
from tests.views import samples
from tests.views.test_text import printed


def test_a_file_with_only_the_promised_keys_renders():
    page = reports.render_html(samples.MINIMAL)
    for text in ("<h1>Failed</h1>", "Ties round away from zero.", "cases/3fa1c2.npz", "scale_rule=floor", "412"):
        assert text in page


@pytest.mark.parametrize(
    ("results", "title"),
    [
        (samples.results(samples.subject("a")), "Passed"),
        (samples.results(samples.subject("a"), samples.subject("b", [samples.finding()])), "Failed"),
        (samples.results(samples.subject("a", [samples.finding(known="accepted")], verdict="known")), "Nothing new"),
        (samples.results(samples.subject("a"), samples.subject("b", verdict="error")), "Could not finish"),
        (samples.results(samples.subject("a", verdict="great")), "Could not finish"),
        (samples.results(samples.subject("a"), run={"complete": False}), "Incomplete"),
        (samples.results(samples.subject("a"), run={"missing_shards": [2]}), "Incomplete"),
        (samples.results(samples.subject("a", verdict="unsupported", cases=0)), "Nothing was checked"),
        (samples.results(), "Nothing was checked"),
        (samples.results(compile=[samples.build("sm90")]), "Compiled, not run"),
        (samples.results(compile=[samples.build("sm90"), samples.build("sm80", "fail")]), "Failed"),
    ],
)
def test_every_view_gives_the_same_verdict(results, title):
    assert f"<h1>{title}</h1>" in reports.render_html(results)
    assert reports.render_markdown(results).startswith(f"# mxcheck: {title}\n")
    assert printed(results).splitlines()[-1].startswith(f"{title}.")


def test_bits_are_split_by_field_and_the_wrong_one_is_marked():
    page = reports.render_html(samples.results(samples.subject("a", [samples.finding()])))
    assert '<i class="s">0</i><i class="e">10000000</i><i class="m">01000000000000000000000</i>' in page
    assert '<i class="s">0</i><i class="e">10</i><i class="m"><u>1</u></i>' in page
    assert "[0, 2] … [0, 31]" in page


def test_subjects_of_one_name_get_links_of_their_own():
    twins = [samples.subject(name, [samples.finding()]) for name in ("a b", "a-b", "a b", "a b 2")]
    ids = re.findall(r' id="([^"]+)"', reports.render_html(samples.results(*twins)))
    assert len(ids) == len(set(ids))


def test_a_map_has_one_pixel_for_each_cell():
    drawn = _pictures.draw_map(MapPicture(rows=7, columns=3, cell=[4, 1], cells=[" ..", "xX."], tile=[4, 2]))
    image = base64.b64decode(drawn.image.partition(",")[2])
    assert zlib.decompressobj().decompress(image.partition(b"IDAT")[2]) == bytes([0, 0, 1, 1, 0, 2, 3, 1])
    assert drawn.caption.startswith("Wrong at row 4–6; column 0–1.")
    assert drawn.tile_edges == "M0 4H3M2 0V8"


def test_a_thin_line_in_a_large_map_is_outlined():
    drawn = _pictures.draw_map(MapPicture(cell=[2, 1], cells=["X" + "." * 255, ".xX" + "." * 253]))
    assert (drawn.outlines, len(drawn.rings)) == ("M0 0H1v2H0zM1 2H3v2H1z", 3)


def test_a_result_off_the_number_line_is_drawn_beyond_its_ends():
    line = _pictures.draw_number_line(NumberLinePicture(input="2.5", below="2", above="3", expected="2.0", actual="6"))
    stops = sorted((stop.x, stop.value, stop.expected, stop.actual) for stop in line.stops)
    assert [stop[1:] for stop in stops] == [("2", True, False), ("3", False, False), ("6", False, True)]
    assert "neither neighbour" in line.caption


@pytest.mark.parametrize("render", [reports.render_html, reports.render_markdown])
def test_the_wrong_argument_is_named(render):
    with pytest.raises(TypeError, match="results: expected the parsed"):
        render("results.json")
    with pytest.raises(ValueError, match="baseline: expected schema 1, got 2"):
        render(samples.MINIMAL, {"schema": 2})


_WHOLE = samples.results(
    samples.subject("a", [samples.finding(pictures=[samples.error_map(["X."], tile=[1, 1]), samples.moves()])]),
    samples.subject("b", [samples.finding(rate={"failed": 1, "runs": 20})], coverage={"codes": [1, 2]}),
    compile=[samples.build("sm90", registers=32)],
)


@pytest.mark.slow
@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(samples.paths(_WHOLE))[2:]), samples.JSON)
def test_any_value_anywhere_still_renders(path, value):
    results = samples.replaced(_WHOLE, path, value)
    assert reports.render_html(results, _WHOLE).endswith("</html>")
    assert reports.render_markdown(results).startswith("# mxcheck: ")
    assert reports.render_junit(results).endswith("</testsuites>\n")
    assert printed(results)


def test_a_value_of_the_wrong_type_costs_only_itself():
    found = samples.finding(shape="wide", rule=7, pattern=["kept", []], rate={"failed": "some", "runs": 20})
    text = printed(samples.results(samples.subject("a", [found, None], cases=-1, ran_on=3)))
    for part in ("ties-away in a", "Rule: 7", "Pattern: Wrong values: 1 of 33. kept", "0 of 20 calls", "<- wrong"):
        assert part in text


def test_coverage_names_what_was_not_met_and_plots_each_shape():
    assert _pictures.gaps([1, 0, 0, 5, 0]) == "1–2, 4"
    drawn = _pictures.scatter([[1, 16], [2, 256, 256], [16, 1]])
    assert drawn.dots == "M100 40h0M200 0h0M0 20h0"
    assert drawn.column_ticks == [(0, 1), (25, 4), (50, 16), (75, 64), (100, 256)]


def test_each_cause_is_listed_once_with_its_number_of_subjects():
    subjects = [samples.subject(name, [samples.finding("shared")]) for name in "abcde"]
    run = samples.results(*subjects, samples.subject("f", [samples.finding("lone")]))
    listed = re.findall(r">(\w+)</a><span>[^<]*</span><small>([^<]*)", reports.render_html(run))
    assert listed == [("shared", "5 subjects"), ("lone", "1 subject")]
    assert "  Also in d, e.\n" in printed(run)


def test_the_causes_are_all_listed_in_words_that_hold_for_every_subject():
    raising = [
        samples.subject(
            name, [samples.finding("exception", summary=f"It raised {name}.", rule="It returns.", reach=reach)]
        )
        for name, reach in (("KeyError", "ordinary"), ("TypeError", "view"))
    ]
    run = samples.results(*raising, samples.subject("many", [samples.finding(f"cause-{i}") for i in range(12)]))
    page, markdown = reports.render_html(run), reports.render_markdown(run)
    for overview in (page.partition("</header>")[0].partition('"Causes"')[2], markdown.partition("## Findings")[0]):
        assert "in its own way: It returns." in overview and "raised" not in overview
        assert "ordinary or view" in overview and "The kernel shows cause-11." in overview
