"""The HTML report in a real Chromium, opened as a local file."""

import os
import shutil

import pytest

import reports
from tests.views import samples

FLAGS = (
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage",
)  # fmt: skip


@pytest.fixture(scope="module")
def browser():
    give_up = pytest.fail if os.environ.get("MXCHECK_REQUIRE_BROWSER") == "1" else pytest.skip
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        give_up("needs chromium and chromedriver on PATH (Debian: apt-get install chromium chromium-driver)")
    try:
        from selenium import webdriver
    except ImportError:
        give_up("needs selenium, from the test extra")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (*FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


class Page:
    def __init__(self, browser, path):
        self.browser, self.path = browser, path

    def open(self, results, baseline=None, *, width=1200, scheme="light", fragment=""):
        self.path.write_text(reports.render_html(results, baseline), encoding="utf-8")
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        self.browser.get(self.path.as_uri() + fragment)

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def each(self, selector, expression):
        """A JavaScript expression of `e` for every visible match."""
        matches = "[...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.browser.execute_script(f"return {matches}.map(e => {expression})", selector)

    def texts(self, selector):
        return self.each(selector, "e.textContent.trim()")


@pytest.fixture
def page(browser, tmp_path):
    yield Page(browser, tmp_path / "report.html")
    # A script error, or any request that the page's policy had to block.
    assert browser.get_log("browser") == []


def test_it_answers_in_order_and_says_what_was_no_gpu(page):
    page.open(samples.varied())
    assert page.texts("h1, h2") == [
        "Failed",
        "What is wrong",
        "What was checked",
        "Compiled, not run",
        "Each build",
        "Environment",
    ]
    assert page.texts("header .place") == [
        "Triton interpreter, not a GPU",
        "GPU: Sample GPU",
        "Compiled only, not run on a GPU",
    ]
    assert page.each("#matrix td a:not(.hollow)", "e.hash") == ["#subject-sound"]
    assert page.texts("#compile > .panel.scroll .status") == ["○ compiled", "– unsupported", "✗ failed"]
    assert page.browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_the_pictures_are_drawn(page):
    page.open(samples.varied())
    page.one("#fold").click()
    assert page.each(".map img", "[e.naturalHeight, e.naturalWidth]") == [[48, 64], [16, 256]]
    assert page.each(".moves .wrong, .map .tiles", "e.getBoundingClientRect().width > 100") == [True, True]
    below, above, pointer = page.each(
        ".number-line circle, .pointer", "(box => box.x + box.width / 2)(e.getBoundingClientRect())"
    )
    assert pointer == pytest.approx((below + above) / 2, abs=1)
    assert not page.texts(".histogram")
    page.one("#subject-sound summary").click()
    assert page.texts("#subject-sound dd")[2].startswith("198 of 256 covered")


def test_filters_narrow_findings_subjects_and_matrix(page):
    page.open(samples.varied())
    page.one("#query").send_keys("GEMM bf16")
    assert (page.texts(".finding .cause"), page.texts(".subject summary b")) == (["bad-tile"], ["matmul"])
    assert page.texts("#matrix th[scope=row]") == ["bf16 × mxfp4"]
    page.one("[value=pass] + span").click()
    assert page.texts("#no-match")
    page.one("#query").send_keys("\b" * 9)
    assert (page.texts(".finding"), page.texts(".subject summary b")) == ([], ["sound"])


def test_a_link_opens_its_finding_even_past_a_filter(page):
    link = "#finding-upcast-zero-scale"
    seen = "e.open && e.getBoundingClientRect().top >= 0 && e.getBoundingClientRect().top < innerHeight / 2"
    page.open(samples.varied(), fragment=link)
    assert page.each(link, seen) == [True]
    page.one("#query").send_keys("matmul")
    assert page.each(link, seen) == []
    page.browser.execute_script("arguments[0].click()", page.one(f"#matrix [href='{link}']"))
    assert page.each(link, seen) == [True]


@pytest.mark.parametrize("clipboard_api", [True, False])
@pytest.mark.parametrize(("box", "key"), [("command", "replay"), ("script", "script")])
def test_copy_buttons_fill_the_clipboard(page, box, key, clipboard_api):
    from selenium.webdriver.support.wait import WebDriverWait

    text = f"{samples.finding()[key]}# {clipboard_api}"
    page.open(samples.results(samples.subject("a", [samples.finding(**{key: text})])))
    page.browser.execute_cdp_cmd(
        "Browser.grantPermissions", {"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}
    )
    if not clipboard_api:
        page.browser.execute_script("navigator.clipboard.writeText = undefined")
    button = page.one(f".{box} button")
    button.click()
    WebDriverWait(page.browser, 30, 0.05).until(lambda _: button.text == "Copied")
    assert page.browser.execute_script("return navigator.clipboard.readText()") == text


def test_further_rows_show_on_request(page):
    page.open(samples.varied())
    assert len(page.texts("#finding-matmul-bad-tile tr.wrong")) == 6
    page.one("#finding-matmul-bad-tile .more").click()
    assert len(page.texts("#finding-matmul-bad-tile tr.wrong")) == 20


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_theme_follows_the_system_until_switched(page, scheme):
    def is_dark():
        return page.each("body", "getComputedStyle(e).backgroundColor.match(/\\d+/)[0] < 128")[0]

    page.open(samples.MINIMAL, scheme=scheme)
    assert is_dark() == (scheme == "dark")
    page.one("#theme").click()
    assert is_dark() != (scheme == "dark")
    page.browser.refresh()
    assert is_dark() != (scheme == "dark")


def test_nothing_overflows_at_400_pixels(page):
    results = samples.varied()
    results["subjects"][0]["name"] = "long_name_" * 20
    page.open(results, samples.MINIMAL, width=400)
    page.each("details", "e.open = true")
    assert set(page.each("html, .block .scroll, .exhibit", "e.scrollWidth - e.clientWidth")) == {0}


def test_verdicts_differ_without_colour(page):
    page.open(samples.varied())
    assert len(set(page.texts("#matrix td a"))) == 5


def test_user_text_stays_text(page):
    page.open(samples.hostile(), samples.hostile())
    assert page.texts("h3") == page.texts(".command pre") == [samples.HOSTILE_SHOWN]
    assert page.browser.execute_script("return document.querySelectorAll('[onerror], script').length") == 1


def test_new_and_fixed_findings_are_marked(page):
    before = samples.results(samples.subject("a", [samples.finding("stays"), samples.finding("goes")]))
    after = samples.results(samples.subject("a", [samples.finding("stays"), samples.finding("arrives")]))
    page.open(after, before)
    assert page.texts(".finding summary .tag") == ["arrives", "new", "stays", "unchanged"]
    assert page.texts("#baseline .tag") == ["new", "fixed", "unchanged"]


def test_a_million_mismatches_in_200_subjects_stay_small(page):
    page.open(samples.huge())
    assert page.path.stat().st_size < 5_000_000
    assert len(page.texts(".finding h3")) == len(page.texts(".subject")) == 200
    # Closed findings are not laid out, which is what keeps the page quick.
    assert len(page.texts(".finding .map")) == 4
    page.one("#query").send_keys("kernel_199")
    page.one("#finding-kernel_199-cause-1 summary").click()
    assert page.texts(".command pre") == ["mxcheck replay out/cases/cause-1.npz"]
    assert "Shortened" in page.texts(".finding .body > .hint")[0]


def test_the_filter_takes_whole_words_and_outlives_a_visit_elsewhere(page):
    gpu, goes = {"kind": "gpu", "name": "Sample GPU"}, [samples.finding("goes")]
    cast, upcast = samples.subject("quantize"), samples.subject("dequantize", op="dequantize")
    rest = [samples.subject(name, op="encode", formats=["e4m3"]) for name in ("gpu_like", "kernel_1", "kernel_10")]
    before = samples.results({**cast, "findings": goes}, {**upcast, "findings": goes})
    page.open(samples.results(cast, upcast, *rest, samples.subject("real", op="decode", ran_on=gpu)), before)

    def shown(query):
        page.one("#query").send_keys("\b" * 9 + query)
        return page.texts(".subject summary b")

    assert [shown(query) for query in ("gpu", "kernel_1", "kern", "fp4 deq", "(", "quantize")] == [
        ["real"], ["kernel_1"], ["kernel_1", "kernel_10"], ["dequantize"], [], ["quantize"],
    ]  # fmt: skip
    assert page.each("#baseline li", "e.dataset.words.split(' ')[0]") == ["quantize"]
    page.browser.get("about:blank")
    for come_back in (page.browser.back, page.browser.refresh):
        come_back()
        assert (page.each("#query", "e.value"), page.texts(".subject summary b")) == (["quantize"], ["quantize"])


def test_a_dead_link_says_so_and_the_keyboard_gets_to_the_subjects(page):
    from selenium.webdriver import ActionChains, Keys

    page.open(samples.varied(), fragment="#finding-rounder-mended")
    assert page.texts("#gone code") == ["#finding-rounder-mended"]
    ActionChains(page.browser).send_keys(Keys.TAB, Keys.ENTER).pause(0.2).perform()
    assert page.each(":focus", "e.parentElement.id") == ["subject-rounder"]
    assert not page.texts("#gone")
    assert set(page.each("#matrix td a", "e.tabIndex")) == {-1}


def test_a_real_gpu_run(page):
    results = samples.on_a_gpu()
    page.open(results)
    assert set(page.texts(".place")) == {"GPU: NVIDIA H200"}
    assert page.texts(".finding .cause") == ["ties-away"] and len(page.texts(".number-line, tr.wrong")) == 2
    page.one(".script summary").click()
    assert page.each(".script pre", "e.textContent") == [results["subjects"][0]["findings"][0]["script"]]
