"""The page in headless Chromium."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import etl
from tests.audio import sounds
from tests.frozen.reading import FOLDER
from tests.tables import spec_for, write
from tests.text import talks

pytestmark = pytest.mark.slow

MARKUP = "\"'></title></pre></style><img src=x onerror=alert(1)><b id=injected>{{7*7}}&amp;"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=chromium, args=[*flags, "--disable-sync", "--no-first-run"])
        yield launched
        launched.close()


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a dataset's report, which must fetch nothing and log nothing."""
    page, events = browser.new_context(offline=True, viewport={"width": 1200, "height": 800}).new_page(), []
    file = tmp_path / "report.html"
    page.on("request", lambda request: request.url.startswith(("data:", file.as_uri())) or events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))

    def open_report(uri):
        etl.write_report(uri, file)
        page.goto(file.as_uri())
        return page

    yield open_report
    page.context.close()
    assert events == []


@pytest.mark.parametrize(
    ("kind", "sections"),
    [
        ("0.1.0/table", "features lengths drift samples rejected"),
        ("0.3.0/chat", "changes features packing drift samples rejected"),
        ("0.3.0/audio", "changes features lengths drift samples rejected"),
        ("0.3.0/joins", "joins changes features lengths drift samples filtered"),
        ("0.3.0/mixed", "changes features lengths drift samples filtered"),
        ("0.1.0/graph", "features samples rejected"),
    ],
)
def test_each_kind_shows_its_sections_and_fits_the_window(opened, kind, sections):
    page = opened(FOLDER / kind / "dataset")
    targets = "links => links.map(link => document.querySelector(link.hash).id)"
    assert page.eval_on_selector_all("nav a", targets) == ["sources", "rows", *sections.split(), "build"]
    assert page.eval_on_selector_all("#features rect.g0", "bars => bars.some(bar => bar.getBBox().height > 20)")
    for width in (1200, 400):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_users_text_stays_text(opened, tmp_path):
    name = MARKUP.replace("/", "")
    messages = [talks.said(MARKUP, f"{MARKUP}\u202e"), talks.said(MARKUP, MARKUP), [{"role": MARKUP, "content": "?"}]]
    write(tmp_path / "raw" / name, {MARKUP: [MARKUP] * 3, "messages": messages})
    features = {
        "input_ids": {"type": "chat", "tokenizer": talks.write_tokenizer(tmp_path / "tokenizer")},
        "kind": {"type": "category", "column": MARKUP},
        "copy": {"type": "copy", "column": MARKUP},
    }
    page = opened(etl.build(spec_for(tmp_path, features, output=f"out{name}")).uri)
    assert page.locator("#injected, img, script").count() == 0
    assert page.title() == f"out{name}, version 1"
    assert page.locator("figcaption b").all_inner_texts().count(MARKUP) == 1
    assert page.locator("td.value").all_text_contents().count(MARKUP) == 2
    marked = sorted(page.locator(".example mark").all_text_contents())
    assert marked == [f"{MARKUP}<|end|>\n", f"{MARKUP}\\u202e<|end|>\n"]
    assert f"raw/{name}" in page.inner_text("#rejected")
    assert MARKUP in page.inner_text("#findings")


def test_a_clip_plays_as_it_was_stored(opened, tmp_path):
    manifest, [clip] = sounds.corpus(tmp_path, [0.25])
    spec = sounds.spec_of(manifest, tmp_path / "out")
    spec["features"]["mel"] = spec["features"]["audio"] | {"log_mel": {"n_mels": 20}}
    spec["features"]["whisper"] = spec["features"]["audio"] | {"log_mel": "whisper"}
    page = opened(Path(etl.build(spec).uri))
    heard = page.eval_on_selector(
        "audio",
        """async audio => {
            await audio.play();
            await new Promise(resolve => audio.onended = resolve);
            const bytes = Uint8Array.from(atob(audio.src.split(",")[1]), letter => letter.charCodeAt(0));
            const decoded = await new OfflineAudioContext(1, 1, 16000).decodeAudioData(bytes.buffer);
            return {seconds: audio.currentTime, samples: [...decoded.getChannelData(0)]};
        }""",
    )
    assert heard["seconds"] == pytest.approx(0.25, abs=0.01)
    np.testing.assert_allclose(heard["samples"], clip / 32768, atol=2e-5)
    mel, whisper = page.eval_on_selector_all("img", "all => all.map(img => [img.naturalWidth, img.naturalHeight])")
    assert (mel, whisper[1]) == ([26, 20], 80)
