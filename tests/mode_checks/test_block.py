"""`with bnfold.watch():` in a script, a pytest fixture and a Jupyter kernel."""

import inspect
import io
import pkgutil
import runpy
import sys
from contextlib import redirect_stderr

import pytest
import torch
from jupyter_client import KernelManager
from torch import nn

import bnfold
from tests.mode_checks.support import ENVIRONMENT, ROOT

X = torch.randn(8, 4)


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def test_findings_are_values_and_are_told_once_as_they_become_certain(capsys):
    model = net()
    with bnfold.watch() as watched, torch.no_grad():
        for _ in range(5):
            line = next_line()
            print(model(X).sum())
        assert capsys.readouterr().err.count("BNF001") == len(watched.findings) == 1
    (finding,) = watched.findings
    assert isinstance(finding, bnfold.ModeFinding)
    assert (finding.code, finding.line, finding.column, finding.count) == ("BNF001", line, 19, 5)
    assert str(finding).startswith(f"{finding.path}:{line}:19: BNF001 `model` ran in train mode")
    assert watched.summary == "bnfold watch: 1 finding in 5 model calls and 0 optimizer steps."
    assert capsys.readouterr().err == f"\n{watched.summary}\n"


def test_blocks_overlap_and_leave_pytorch_as_it_was():
    before = dict(vars(nn.Module))
    outer, inner = bnfold.watch(), bnfold.watch()
    outer.__enter__()
    inner.__enter__()
    net()(X)
    outer.__exit__(None, None, None)
    net()(X)
    inner.__exit__(None, None, None)
    net()(X)
    assert (len(outer.findings), len(inner.findings)) == (1, 2)
    assert dict(vars(nn.Module)) == before


def test_an_exception_passes_and_the_step_that_it_cut_short_is_no_finding():
    model = net()
    with pytest.raises(RuntimeError, match="size"), bnfold.watch() as watched:
        print(model(X) + torch.ones(3))
    assert watched.findings == ()


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_exception_does_not_hide_an_evaluation_with_gradients_on(error):
    model = net()
    with pytest.raises(error), bnfold.watch() as watched:
        model(X).sum().backward()
        print([model(X).sum().item() for _ in range(4)])
        raise error
    assert [(finding.code, finding.count) for finding in watched.findings] == [("BNF001", 4)]


def test_a_rollout_that_is_cut_short_before_its_backward_pass_is_no_finding():
    model = net()
    with pytest.raises(KeyboardInterrupt), bnfold.watch() as watched:
        model(X).sum().backward()
        loss = sum([model(X).sum() for _ in range(4)])
        if loss.isfinite():
            raise KeyboardInterrupt
        loss.backward()
    assert watched.findings == ()


def test_a_very_long_expression_hides_no_finding(tmp_path):
    (tmp_path / "long.py").write_text(f"print(model(X){' + 1' * 500})")
    with bnfold.watch() as watched:
        runpy.run_path(str(tmp_path / "long.py"), {"model": net(), "X": X})
    assert [finding.code for finding in watched.findings] == ["BNF001"]


def test_sys_exit_is_an_ordinary_end():
    with pytest.raises(SystemExit), bnfold.watch() as watched:
        print(net()(X))
        sys.exit()
    assert [finding.code for finding in watched.findings] == ["BNF001"]


def test_a_closed_standard_error_does_not_stop_the_program():
    closed = io.StringIO()
    closed.close()
    with redirect_stderr(closed), bnfold.watch() as watched:
        print(net()(X))
    assert [finding.code for finding in watched.findings] == ["BNF001"]


def test_one_object_serves_blocks_in_turn_but_not_nested():
    before = dict(vars(nn.Module))
    watched = bnfold.watch()
    with pytest.raises(bnfold.InputError, match="already open"), watched, watched:
        pytest.fail("the block ran")
    with watched:
        print(net()(X))
    assert len(watched.findings) == 1
    assert dict(vars(nn.Module)) == before


def test_a_fault_in_the_watcher_is_told_and_the_program_goes_on(monkeypatch, capsys):
    class Secretive(nn.Dropout):
        def parameters(self):
            raise KeyError("private")

    monkeypatch.delenv("BNFOLD_TRACEBACK", raising=False)
    with bnfold.watch():
        assert Secretive(1)(X).equal(torch.zeros_like(X))
        assert net()(X).shape == X.shape
    assert "error: the watcher: stopped early, after KeyError" in capsys.readouterr().err


def test_watching_goes_on_after_require_eval_has_raised():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand(1) * self.training

    with bnfold.watch() as watched:
        with pytest.raises(bnfold.TrainingModeError), bnfold.require_eval():
            Noisy()(X)
        line = next_line()
        print(net()(X))
    assert watched.findings[-1].line == line and "in 2 model calls" in watched.summary


def test_eval_mode_from_before_the_block():
    model = net().eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with bnfold.watch() as watched:
        model(X).sum().backward()
        optimizer.step()
    assert [finding.code for finding in watched.findings] == ["BNF002"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_summary_names_what_could_not_be_watched():
    model = net()
    with bnfold.watch() as watched:
        torch.jit.script(model)(X)
        torch.compile(lambda x: model(x), backend="eager")(X)
    assert watched.summary.endswith(
        "Not watched: TorchScript modules; functions that torch.compile compiled."
    )


@pytest.fixture
def watched():
    with bnfold.watch() as watched:
        yield watched


def test_in_a_fixture(watched):
    model = net()
    with torch.no_grad():
        assert all(model(X).sum().isfinite() for _ in range(3))
    assert [finding.code for finding in watched.findings] == ["BNF001"]


def test_the_manual_shows_what_is_printed(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    with bnfold.watch():
        runpy.run_path("samples/forgotten_eval.py")
    printed = capsys.readouterr().err.replace("\n\n", "\n")
    shown = f"$ bnfold watch samples/forgotten_eval.py{printed}```"
    assert shown in (ROOT / "docs/mode-checks.md").read_text("utf-8")


def test_bad_settings_are_refused_before_the_block(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.bnfold")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(bnfold.InputError, match="TOML"), bnfold.watch():
        pytest.fail("the block ran")


def test_no_import_can_hide_a_public_name():
    assert not {module.name for module in pkgutil.iter_modules(bnfold.__path__)} & {*bnfold.__all__}


CELLS = [
    "import bnfold, torch\nmodel = torch.nn.Sequential(torch.nn.BatchNorm1d(4))",
    "def predict(x):\n    return model(x).argmax(1)",
    "%time pass\nwith bnfold.watch() as watched:\n    print(predict(torch.randn(8, 4)))",
    "with bnfold.watch() as quiet:\n    print(predict(torch.randn(8, 4)))  # bnfold: ignore",
    "%%time\nwith bnfold.watch() as timed:\n    print(model(torch.randn(8, 4)))",
    "assert [f.cell for f in timed.findings] == [5]",
    "assert [(f.cell, f.line) for f in watched.findings + quiet.findings] == [(2, 2)]",
]


def test_in_a_jupyter_kernel(tmp_path):
    errors = []

    def collect(message):
        if message["content"].get("name") == "stderr":
            errors.append(message["content"]["text"])

    kernel = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
    kernel.start_kernel(cwd=tmp_path, env=ENVIRONMENT | {"IPYTHONDIR": str(tmp_path)})
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        for cell in CELLS:
            reply = client.execute_interactive(cell, output_hook=collect, timeout=120)["content"]
            assert reply["status"] == "ok", reply["traceback"]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert "<notebook>:cell 2:2:12: BNF001 `model` ran in train mode" in "".join(errors)
