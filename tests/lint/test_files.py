"""Which files are checked, how they are read, and the limits."""

import cProfile
import json
import os

import pytest

from tests.lint.support import BUG, findings, notebook, run, write


def paths(*arguments):
    return [finding["path"] for finding in findings(*arguments)]


def places():
    return [(finding["cell"], finding["line"], finding["column"]) for finding in findings()]


def test_folders_skip_environments_hidden_folders_and_other_files(here):
    for name in ("src/a.py", "env/b.py", "conda/c.py", ".tox/d.py", "node_modules/e.py", "f.txt"):
        write(here, name, BUG)
    write(here, "env/pyvenv.cfg", "")
    write(here, "conda/conda-meta/history", "")
    os.symlink(here, here / "src" / "loop")
    assert paths() == ["src/a.py"]
    assert paths("env/b.py", "src", "src/a.py") == ["env/b.py", "src/a.py"]


@pytest.mark.parametrize(
    ("patterns", "left"),
    [
        ("a.py", ["x/b.py"]),
        ("/a.py", ["x/a.py", "x/b.py"]),
        ("x/", ["a.py"]),
        ("data\\\n!\n[z-a]\nx/", ["a.py"]),
        ("a.py/", ["a.py", "x/a.py", "x/b.py"]),
        ("*.py\n!b.py", ["x/b.py"]),
        ("x/**\n!x/b.py", ["a.py", "x/b.py"]),
        ("# a.py\r\n**/[b-c].py  \r\n", ["a.py", "x/a.py"]),
    ],
)
def test_gitignore(here, patterns, left):
    for name in ("a.py", "x/a.py", "x/b.py"):
        write(here, name, BUG)
    write(here, ".gitignore", patterns)
    assert paths() == left


def test_gitignore_above_the_folder_applies(here):
    write(here, ".gitignore", "x/a.py")
    write(here, "x/a.py", BUG)
    assert (paths("x"), paths("x/a.py")) == ([], ["x/a.py"])


@pytest.mark.parametrize(
    "data",
    [
        BUG.encode("utf-8-sig"),
        BUG.replace("\n", "\r\n").encode(),
        BUG.replace("\n", "\r").encode(),
        (
            BUG.replace("import torch, torchvision\n", "# coding: latin-1\nimport torchvision; ")
            + "# é"
        ).encode("latin-1"),
        BUG.replace("torchvision\n", "torchvision  # \x0c \u2028\n", 1).encode(),
    ],
)
def test_ways_of_saving_change_nothing(here, data):
    write(here, "a.py", data)
    assert places() == [(None, 3, 7)]


def test_columns_count_characters(here):
    write(here, "a.py", BUG.replace("print(", "print('é✓', "))
    assert places() == [(None, 3, 13)]


def test_imports_are_read_and_never_run(here):
    write(
        here,
        "nets.py",
        "from torch import nn\nopen('ran', 'w')\ndef make():\n    return nn.Dropout(0.1), 1\n",
    )
    write(here, "a.py", BUG + "import nets\nnets.make()\n")
    assert paths() == ["a.py"]
    assert sorted(os.listdir(here)) == [".git", "a.py", "nets.py"]


@pytest.mark.parametrize(
    "cell",
    [
        "%matplotlib inline\n!pip install torch \\\n  timm",
        "files = !ls\nnet?\n%cd data",
        "%%bash\necho (",
        "%%time\nx = 1",
        "pip install torch",
        "if True:\n    !ls",
        "  x = 1\n  y = 2",
        "text = '''\n%s\n'''",
        "await fetch()",
        "x = \\\n  !ls\ny = % pwd",
        "found['a=b'] = !ls\na.b, (c, *d) = %sx ls\nfiles: list = !ls \\\n -l",
        "f(a=1)[\n0] = !echo it's (",
        "x = (a\n%b\n!= c)\n!ls",
        "text = '''\n!ls'''\n!ls",
        "# it's (\n!ls\nx = 1  # why?",
        "torch.*norm*?\nnp.ones??\n%time?\nd['a'].b?",
        "/print 1\n,print a b\n;print a b\n!!ls",
        ">>> for a in b:\n...     !ls",
        "In [1]: if a:\n   ...:     b = 1",
        "%%capture\n%%bash\necho (",
        "%%timeit -n 1\n  x = 1\n  !ls",
        "  x = 1\ny = 2",
        "cd ..\nls -l a\nuv pip install x\ntime -= 1\nrun if a else (\nb)",
        "%time !ls\nx = %time !ls",
    ],
)
def test_notebook_cells_that_are_not_plain_python(here, cell):
    write(here, "a.ipynb", notebook(cell, *BUG.rsplit("\n", 2)[:2]))
    assert places() == [(4, 1, 7)]


def test_a_timed_line_of_a_notebook_is_checked_in_place(here):
    write(here, "a.ipynb", notebook(BUG.replace("print", "%time print")))
    assert run()[1].startswith(
        "a.ipynb:cell 2:3:13: BNF001 `net` runs inference in train mode (built at cell 2, line 2"
    )


@pytest.mark.parametrize(
    "line",
    [
        "y = %time net(batch)\nprint(y.argmax())",
        "out['y'] = %time net(batch).argmax()",
        "%time y = net(batch).argmax(\\\n  1)",
        "%time --no-raise-error print(net(batch).argmax())",
        "took = %timeit -o -n 3 -r1 print(net(batch).argmax())",
        "%prun -s cumulative print(net(batch).argmax())",
        "%time for batch in loader: print(net(batch).argmax())",
    ],
)
def test_timed_code_keeps_its_column(here, line):
    write(here, "a.ipynb", notebook(BUG.rsplit("\n", 2)[0], line))
    assert places() == [(3, 1, line.index("net(") + 1)]


def test_a_name_that_a_magic_assigns_is_no_longer_the_model(here):
    write(here, "a.ipynb", notebook(BUG.replace("print", "net = %recall 1\nprint")))
    assert places() == []


def test_a_broken_cell_is_reported_and_the_others_are_checked(here):
    write(here, "a.ipynb", notebook("x = 1", "y = 2\nthis is no Python", BUG))
    status, out, err = run()
    assert status == 1
    assert "syntax error at cell 3, line 2" in err
    assert out.startswith("a.ipynb:cell 4:3:7: BNF001")


def test_the_case_of_the_extension_changes_nothing(here):
    write(here, "a.IPYNB", notebook(BUG))
    write(here, "b.PY", BUG)
    assert paths() == ["a.IPYNB", "b.PY"]


@pytest.mark.parametrize(
    ("metadata", "is_python"),
    [
        ({"kernelspec": {"language": "R"}}, False),
        ({"kernelspec": {"name": "mine"}, "language_info": {"name": "julia"}}, False),
        ({"kernelspec": {"name": "ir"}}, False),
        ({"kernelspec": {"name": "iris", "language": ""}}, True),
        ({"kernelspec": None, "language_info": {"name": "Python"}}, True),
    ],
)
def test_a_notebook_in_another_language_is_skipped(here, metadata, is_python):
    write(here, "a.ipynb", json.dumps(json.loads(notebook(BUG)) | {"metadata": metadata}))
    assert len(places()) == is_python


def test_a_cell_in_another_language_is_skipped(here):
    content = json.loads(notebook("SELECT a FROM b", BUG))
    content["cells"][1]["metadata"] = {"vscode": {"languageId": "sql"}}
    write(here, "a.ipynb", json.dumps(content))
    assert places() == [(3, 3, 7)]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.py", "#" * 2_000_001, "larger than the limit of 2 MB"),
        ("a.py", BUG + "x = " + "(" * 201 + ")" * 201, "too many nested parentheses"),
        ("a.py", BUG + "x = " + "a + " * 100_000 + "a", "nests too deeply"),
        ("a.py", BUG + "x = net" + ".a()" * 5000, "nests too deeply"),
        ("a.py", BUG.encode("utf-16"), "save it as UTF-8"),
        ("a.py", b"# coding: nothing\n", "fix its coding line"),
        ("a.ipynb", "[" * 100_000, "not valid notebook JSON"),
        ("a.ipynb", '{"worksheets": []}', "not a notebook of format 4"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_past_a_limit_there_is_one_clear_error(here, name, data, cause):
    write(here, name, data)
    status, _, err = run(name)
    assert (status, err.count("\n")) == (2, 1)
    assert cause in err


def test_nesting_within_the_limit_is_checked(here):
    write(here, "a.py", BUG + "x = " + "a + " * 500 + "a\ny = x" + ".a()" * 500)
    assert paths() == ["a.py"]


def test_a_pipe_is_refused_rather_than_waited_for(here):
    os.mkfifo(here / "a.py")
    assert "is not a regular file" in run("a.py")[2]


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"def f{n}(m):\n    m.train()\n" + f"    f{n + 1}(m)\n" * 9 for n in range(40))
        + "f0(net)",
        "".join(
            " " * n + "for p in (1, 2, 3, 4):\n" + " " * n + " net.train(p == 1)\n"
            for n in range(60)
        ),
        "".join(
            f"class C{n + 1}(C{n}, C{n - 1}):\n    def f(self): self.eval()\n" for n in range(60)
        ),
        "x = [net]\n" + "x = [x, x, x, x]\n" * 60 + "for a in x: print(a[i][j](x))",
    ],
    ids=["calls", "loops", "bases", "lists"],
)
def test_code_that_multiplies_paths_still_ends(here, text):
    write(here, "a.py", BUG + text)
    assert places()[0] == (None, 3, 7)


BUILD = "def f{0}():\n    net = resnet18(weights='DEFAULT')\n"


@pytest.mark.parametrize(
    "body",
    [
        BUILD + "    print(net(x).argmax())  # bnfold: ignore[BNF002]\n",
        BUILD + "    torch.jit.trace(net, x)\n",
        "class N{0}(nn.Module):\n    def forward(self, x):\n        return F.dropout(x, 0.5)\n",
    ],
)
def test_the_work_grows_in_proportion_to_the_findings(here, body):
    def function_calls(count):
        head = "import torch\nfrom torchvision.models import resnet18\n"
        write(here, "a.py", head + "".join(map(body.format, range(count))))
        write(here, "b.py", "import a\n" + "".join(map("a.f{}()\n".format, range(count))))
        with cProfile.Profile() as profile:
            assert len(findings()) == count
        return sum(entry.callcount for entry in profile.getstats())

    assert function_calls(200) < 11 * function_calls(20)


def test_macos_metadata_and_empty_notebooks_are_passed_over(here):
    write(here, "._a.py", b"\0\5\26\7\0\2\0\0Mac OS X")
    write(here, "._a.ipynb", b"\0\5\26\7\0\2\0\0Mac OS X")
    write(here, "new.ipynb", "")
    write(here, "blank.ipynb", "\n")
    assert run() == (0, "", "")


def test_an_ignored_folder_is_checked_if_it_is_named(here):
    write(here, ".gitignore", "scratch/")
    write(here, "scratch/a.py", BUG)
    assert (paths(), paths("scratch")) == ([], ["scratch/a.py"])
