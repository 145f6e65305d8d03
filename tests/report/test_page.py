"""`--report`."""

import base64
import os
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

import bnfold.report
from bnfold.cli import main
from bnfold.report import charts
from bnfold.report.types import TensorError
from bnfold.verification import timing
from tests.onnx.builder import Builder

SAMPLES = Path(__file__).parents[2] / "samples"


class Page(HTMLParser):
    def __init__(self, path="r.html"):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.text += " " * (tag == "dd")
        if tag == "dl":
            self.colour = dict(attrs)["class"].split()[-1]
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def words_in(address):
    kind, _, content = address.partition(",")
    assert kind == "data:image/svg+xml;base64"
    return [
        element.text
        for element in ElementTree.fromstring(base64.b64decode(content)).findall(".//{*}text")
    ]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BNFOLD_TRACEBACK", "1")
    monkeypatch.setattr(timing, "BUDGET_SECONDS", 0.02)
    shutil.copy(SAMPLES / "digits.onnx", "m.onnx")


def fold(*flags):
    return main(["m.onnx", "--report", "r.html", *flags])


def test_the_page_of_a_fold_has_every_part_and_needs_no_other_file():
    assert fold("-o", "m.onnx") == 0
    page = Page()
    for words in (
        "Verified all 3 changed regions agree",
        "Wrote m.onnx",
        "6 → 1",
        "zero-padding",
        "backward into /stem/Conv",
    ):
        assert words in page.text
    errors, *latencies, weights = map(words_in, page.addresses)
    assert "tolerance" in errors and {"/stem/Conv", "/branches/wide/Conv", "/head/Gemm"} <= set(
        weights
    )
    assert [sum(", median" in words for words in chart) for chart in latencies] == [2, 2]
    assert sorted(os.listdir()) == ["m.onnx", "r.html"]


def test_the_page_of_a_pytorch_fold(monkeypatch):
    monkeypatch.syspath_prepend(SAMPLES)
    assert (
        main(["digits:trained", "--input-shape", "2,1,8,8", "--report", "r.html", "--no-bench"])
        == 0
    )
    page = Page()
    assert "6 → 2" in page.text and {"stem", "branches.wide"} <= set(words_in(page.addresses[-1]))


@pytest.mark.parametrize(
    ("flags", "code", "verdict", "colour"),
    [
        (["--rtol", "1e-12", "--atol", "0"], 1, "FAILED", "bad"),
        (["--strict", "--no-bench"], 1, "Refused 1 BatchNorm stays", "bad"),
        (["--no-verify"], 0, "Unchecked", "warn"),
        (["--no-bench"], 0, "Verified", "good"),
    ],
)
def test_the_verdict_is_not_better_than_the_run(flags, code, verdict, colour):
    assert fold("-o", "out.onnx", *flags) == code
    page = Page()
    assert verdict in page.text and page.colour == colour
    assert ("over the tolerance" in words_in(page.addresses[0])) == (verdict == "FAILED")
    assert ("Wrote nothing" in page.text) == bool(code) != os.path.exists("out.onnx")


def test_the_page_names_no_folder(tmp_path):
    assert (
        main([f"{tmp_path}/m.onnx", f"{tmp_path}/o.onnx", "--report", "r.html", "--no-bench"]) == 0
    )
    assert tmp_path.name not in Page().text
    assert main(["inspect", f"{tmp_path}/m.onnx", "--report", f"{tmp_path}/r.html"]) == 0
    assert tmp_path.name not in Page().text


def test_training_mode_is_told_as_refused_and_as_forced():
    b = Builder()
    onnx.save(b.model(b.bn(b.conv(b.x), training_mode=1, outputs=3)[0]), "m.onnx")
    assert fold() == 1
    assert (
        "Refused" in Page().text
        and Page().text.count("BatchNormalization is in training mode") == 1
    )
    assert fold("--force-eval", "--no-bench") == 0
    assert "backward into" in Page().text and "refuse" not in Page().text.partition("Each norm")[2]


def test_the_fates_follow_the_options():
    b = Builder((2, 4))
    normalised = b.LayerNormalization(b.Tanh(b.bn(b.x)), b.normal(4), b.normal(4))
    onnx.save(b.model(b.Gemm(normalised, b.normal(4, 4), b.normal(4), name="head")), "m.onnx")
    assert fold("--norm-affine", "--leftover", "affine", "--no-verify") == 0
    fates = Page().text.partition("Each norm")[2]
    assert "its scale and shift go into head" in fates and "rewrite" in fates


@pytest.mark.parametrize(
    "name", ["<script>a()</script>", "$x^$", '"><img src=x>', "{{ 7 * 7 }}", "卷积"]
)
@pytest.mark.filterwarnings("error")
def test_a_name_stays_text(name):
    b = Builder()
    onnx.save(b.model(b.bn(b.conv(b.x, name=name), name=f"{name}!")), "m.onnx")
    assert main(["inspect", "m.onnx", "--report", "r.html"]) == 0
    page = Page()
    (chart,) = page.addresses
    assert "script" not in page.tags and f"{name}!" in page.text and name in words_in(chart)


def test_control_characters_are_spelled_out():
    b = Builder()
    onnx.save(b.model(b.bn(b.conv(b.x, name="a\x01\u202e\uffff"))), "m.onnx")
    assert main(["inspect", "m.onnx", "--report", "r.html"]) == 0
    assert "a\\x01\\u202e" in Page().text and "a\\x01\\u202e?" in words_in(Page().addresses[0])


def test_errors_that_a_logarithm_cannot_place_are_still_drawn():
    errors = [(0.0, 0.0), (None, 1e-4), (1e300, 1e-4), (1e-7, 1e-4)]
    tensors = [
        TensorError(name="t", error=e, tolerance=limit, is_output=False, fold=None)
        for e, limit in errors
    ]
    assert {"exactly equal", "NaN, or another shape", "over the tolerance"} <= set(
        words_in(charts.errors(tensors * 50))
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-o", "out.onnx", "--report", "m.onnx"], "would overwrite"),
        (["-o", "out.html", "--report", "./out.html"], "would overwrite"),
        (["-o", "out.onnx", "--report", "link.html"], "would overwrite"),
        (["-o", "out.onnx", "--report", "m.onnx.data"], "End its name in .html"),
        (["-o", "out.onnx", "--report", "nowhere/r.html"], "does not exist"),
    ],
)
def test_a_bad_path_is_refused_before_anything_is_written(flags, words, capsys):
    os.symlink("m.onnx", "link.html")
    assert main(["m.onnx", *flags]) == 2
    assert words in capsys.readouterr().err and sorted(os.listdir()) == ["link.html", "m.onnx"]
    assert Path("m.onnx").read_bytes() == (SAMPLES / "digits.onnx").read_bytes()


def test_a_missing_extra_is_told_before_the_model_is_read(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    monkeypatch.delitem(sys.modules, "bnfold.report.html", raising=False)
    monkeypatch.delattr(bnfold.report, "html", raising=False)
    assert main(["missing.onnx", "--report", "r.html"]) == 2
    assert "'report' extra" in capsys.readouterr().err


def test_an_earlier_page_survives_a_failed_write(monkeypatch):
    def full_disk(path, text, encoding):
        path.write_bytes(text[:10].encode(encoding))
        raise OSError(28, "No space left on device")

    Path("r.html").write_text("earlier")
    monkeypatch.setattr(Path, "write_text", full_disk)
    assert main(["inspect", "m.onnx", "--report", "r.html"]) == 2
    assert Path("r.html").read_text() == "earlier" and sorted(os.listdir()) == ["m.onnx", "r.html"]
