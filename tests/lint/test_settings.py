"""Suppression comments, options and pyproject.toml."""

import pytest

from tests.lint.support import BUG, findings, run, write

TWO_BUGS = BUG + "net.eval\n"


def codes(*arguments):
    return [finding["code"] for finding in findings(*arguments)]


@pytest.mark.parametrize(
    ("comment", "left"),
    [
        ("# bnfold: ignore", []),
        ("#bnfold:ignore[bnf001]", []),
        ("# noqa # bnfold: ignore[BNF003, BNF001] on purpose", []),
        ("# bnfold: ignore[BNF003]", ["BNF001"]),
        ("# noqa: BNF001", []),
        ("# NOQA:E501,bnf001 on purpose", []),
        ("# noqa: E501 unlike BNF001", ["BNF001"]),
        ("# noqa", ["BNF001"]),
        ("# bnfold: ignored", ["BNF001"]),
        ("; note = '# bnfold: ignore'", ["BNF001"]),
        ("\n# bnfold: ignore", ["BNF001"]),
    ],
)
def test_suppression(here, comment, left):
    write(here, "a.py", f"{BUG.rstrip()}  {comment}\n")
    assert codes() == left


def test_suppression_on_any_line_of_the_call(here):
    write(here, "a.py", BUG.replace("(batch)", "(\n    batch,  # bnfold: ignore\n)"))
    assert codes() == []


def test_suppression_at_the_call_of_a_helper(here):
    text = BUG.replace(
        "print(net(batch).argmax())", "def show(m):\n    print(m(batch).argmax())\nshow(net)"
    )
    write(here, "a.py", text)
    assert codes() == ["BNF001"]
    write(here, "a.py", text.replace("show(net)", "show(net)  # bnfold: ignore"))
    assert codes() == []


@pytest.mark.parametrize(
    ("table", "options", "left"),
    [
        ("", [], ["BNF001", "BNF004"]),
        ("", ["--select", "bnf004"], ["BNF004"]),
        ("", ["--ignore", "BNF001, BNF004"], []),
        ('select = ["BNF001"]', [], ["BNF001"]),
        ('ignore = ["BNF001"]', [], ["BNF004"]),
        ('select = ["BNF001"]', ["--select", "BNF004"], ["BNF004"]),
        ('exclude = ["src/"]', [], []),
        ('exclude = ["src"]', ["src/a.py"], []),
    ],
)
def test_options_and_settings(here, table, options, left):
    write(here, "src/a.py", TWO_BUGS)
    write(here, "pyproject.toml", f"\ufeff[tool.bnfold.lint]\r\n{table}\r\n")
    assert codes(*options) == left


def test_the_nearest_table_wins(here):
    write(here, "pyproject.toml", '[tool.bnfold.lint]\nignore = ["BNF001"]')
    write(here, "a/pyproject.toml", '[tool.bnfold.lint]\nignore = ["BNF004"]')
    write(here, "b/pyproject.toml", '[project]\ndependencies = ["bnfold"]')
    for folder in "ab":
        write(here, f"{folder}/x.py", TWO_BUGS)
    assert codes() == ["BNF001", "BNF004"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[tool.bnfold.lint]\nselct = []", "unknown key 'selct'"),
        ('[tool.bnfold.lint]\nselect = "BNF001"', "must be a list of strings"),
        ('[tool.bnfold.lint]\nignore = ["E501"]', "unknown rule code 'E501'"),
        ("[tool.bnfold.lint]\nexclude = ['old\\']", "cannot exclude"),
        ("[tool.bnfold.lint", "is not valid TOML"),
        ("[tool.bnfold]\nlint = 1", "must be a table"),
        ("[tool.bnfold.lint]".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_bad_settings_are_one_clear_error(here, text, cause):
    write(here, "a.py", BUG)
    write(here, "pyproject.toml", text)
    status, out, err = run()
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: pyproject.toml: ")
    assert cause in err


GUESS = """import torch, zoo
net = zoo.Net()
net.load_state_dict(torch.load('n.pt'))
print(net(batch).argmax())
"""


@pytest.mark.parametrize(
    ("table", "options", "reported"),
    [
        ("", [], False),
        ("", ["--strict"], True),
        ("strict = true", [], True),
        ("strict = true", ["--no-strict"], False),
    ],
)
def test_a_guess_is_reported_only_on_request_and_says_so(here, table, options, reported):
    write(here, "a.py", GUESS)
    write(here, "pyproject.toml", f"[tool.bnfold.lint]\n{table}\n")
    ends = [
        (found["guess"], found["message"].rpartition("first ")[2]) for found in findings(*options)
    ]
    assert ends == [(True, "[a guess: the layers of `net` are not in view]")] * reported


def test_strict_must_be_true_or_false(here):
    write(here, "a.py", GUESS)
    write(here, "pyproject.toml", '[tool.bnfold.lint]\nstrict = "yes"\n')
    status, _, err = run()
    assert status == 2
    assert "strict in [tool.bnfold.lint] must be true or false" in err


@pytest.mark.parametrize(("layer", "left"), [("nn.BatchNorm1d(2)", ["BNF001"]), ("nn.Tanh()", [])])
def test_a_model_from_a_registry_is_judged_by_the_projects_models(here, layer, left):
    write(here, "a.py", GUESS.replace("zoo.Net()", "MODELS[name]()"))
    body = f"super().__init__(nn.Linear(2, 2), {layer})\n    def forward(self, x): ...\n"
    write(here, "nets/b.py", f"class B(nn.Sequential):\n    def __init__(self):\n        {body}")
    assert codes("a.py") == left
    assert codes("--strict", "a.py") == ["BNF001"]
