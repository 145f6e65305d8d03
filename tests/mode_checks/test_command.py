"""The program runs as under `python`, and the report comes in the linter's forms."""

import json
import os
import signal
import subprocess
import time

import pytest

from tests.mode_checks.support import ENVIRONMENT, NOTHING_WATCHED, WATCH, python, watch, write

SELF_PORTRAIT = """
    import os, pickle, signal, sys, traceback
    class Mine: pass
    print(sys.argv, sys.orig_argv[1:], __name__, __file__, __spec__ and __spec__.name, sys.path)
    print(sorted(globals()), sorted(sys.modules), len(traceback.extract_stack()))
    print(pickle.dumps(Mine()), sys.stdin.read(), signal.pthread_sigmask(signal.SIG_BLOCK, []))
    print(signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
    print("to stderr", file=sys.stderr)
"""
BUG = """
    import torch
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
    print("own output", int(model(torch.randn(3, 2)).isfinite().sum() / 2), flush=True)
"""


def outcome(done):
    return done.returncode, done.stdout, done.stderr.removesuffix(NOTHING_WATCHED)


@pytest.mark.parametrize("start", [["-m", "app.main"], ["-mapp.main"], ["app"]])
def test_the_program_sees_what_it_would_under_python(tmp_path, start):
    write(tmp_path, "app/main.py", SELF_PORTRAIT.replace("sys.orig_argv[1:], ", ""))
    write(tmp_path, "app/__main__.py", SELF_PORTRAIT)
    arguments = [*start, "--help", "-m", "--", "--output-format", "a b"]
    plain = python(tmp_path, *arguments, input="typed")
    assert plain.returncode == 0
    assert outcome(watch(tmp_path, *arguments, input="typed")) == outcome(plain)


@pytest.mark.parametrize(
    "text",
    ["raise SystemExit(7)", "1 / 0", "raise KeyboardInterrupt"],
)
def test_a_failure_is_the_programs_own(tmp_path, text):
    write(tmp_path, "main.py", text)
    plain = python(tmp_path, "main.py")
    assert plain.returncode != 0
    assert outcome(watch(tmp_path, "main.py")) == outcome(plain)


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_report_to_a_redirected_stream_follows_the_programs_output(tmp_path, stream):
    write(tmp_path, "main.py", "print('own output')")
    command = [*WATCH, "--output-format=json", f"--output-file=/dev/{stream}", "main.py"]
    with (tmp_path / "log").open("w") as log:
        subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, stdout=log, stderr=log, check=True)
    first, rest = (tmp_path / "log").read_text().split("\n", 1)
    assert first == "own output"
    assert json.loads(rest.removesuffix(NOTHING_WATCHED))["findings"] == []


def with_path(folder):
    return ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(folder), ENVIRONMENT["PYTHONPATH"]])}


def test_another_sitecustomize_still_runs(tmp_path):
    write(tmp_path, "site/sitecustomize.py", "mark = 'mine'")
    write(tmp_path, "main.py", "import sys; print(sys.modules['sitecustomize'].mark)")
    done = watch(tmp_path, "main.py", env=with_path(tmp_path / "site"))
    assert (done.returncode, done.stdout, done.stderr) == (0, "mine\n", NOTHING_WATCHED)


def started(folder, text, *options):
    """Returns once the program has printed a line."""
    write(folder, "main.py", text)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*WATCH, *options, "main.py"]
    process = subprocess.Popen(
        command, cwd=folder, env=ENVIRONMENT, start_new_session=True, **pipes
    )
    process.stdout.readline()
    return process


@pytest.mark.parametrize(("send", "name"), [(os.kill, "SIGTERM"), (os.killpg, "SIGINT")])
def test_a_signal_arrives_once(tmp_path, send, name):
    text = f"""
        import signal, time
        got = []
        signal.signal(signal.{name}, lambda *_: got.append(1))
        time.sleep(0.3)
        print(flush=True)
        while not got:
            time.sleep(0.01)
        time.sleep(0.5)
        print(len(got))
    """
    process = started(tmp_path, text)
    send(process.pid, getattr(signal, name))
    assert process.communicate(timeout=60) == ("1\n", NOTHING_WATCHED)
    assert process.returncode == 0


def test_a_killed_command_takes_the_program_with_it(tmp_path):
    process = started(tmp_path, "import time; time.sleep(0.5); print(flush=True); time.sleep(300)")
    process.kill()
    assert process.communicate(timeout=60) == ("", "")  # the pipes close when the program has ended


def test_a_server_is_told_at_once_and_a_kill_loses_nothing(tmp_path):
    server = """
    import time
    with torch.no_grad():
        answers = [model(torch.randn(3, 2)).tolist() for _ in range(4)]
    time.sleep(300)
    """
    process = started(tmp_path, BUG + server, "--output-format=json", "--output-file=out.json")
    assert process.stderr.readline() == "\n"
    assert process.stderr.readline().startswith("main.py:7:16: BNF001 `model` ran in train mode")
    report = tmp_path / "out.json"
    while "BNF001" not in report.read_text():
        time.sleep(0.05)
    (tmp_path / "main.py").write_text("# bnfold: ignore\n" * 9)  # an edit changes nothing
    process.terminate()
    _, likely, _, summary = process.stderr.read().splitlines()
    assert likely.startswith("main.py:3:25: BNF001")
    assert summary == "bnfold watch: 2 findings in 5 model calls and 0 optimizer steps."
    assert process.wait(60) == -signal.SIGTERM
    assert [finding["count"] for finding in json.loads(report.read_text())["findings"]] == [1, 4]


def test_a_failing_program_keeps_its_status_and_its_processes_are_watched(tmp_path):
    write(tmp_path, "work.py", BUG)
    main = """
        import subprocess, sys
        subprocess.run([sys.executable, "work.py"], check=True)
        sys.stderr.write("50%")
        sys.exit(3)
    """
    write(tmp_path, "main.py", main)
    done = watch(tmp_path, "--output-format", "github", "main.py")
    assert (done.returncode, done.stdout) == (3, "own output 3\n")
    assert done.stderr.startswith("50%\n::error file=work.py,line=3,col=25,title=BNF001::")


def test_an_installed_package_is_reported_only_if_none_of_the_users_code_runs(tmp_path):
    launcher = """
        import runpy, torch
        def predict():
            return torch.nn.BatchNorm1d(2)(torch.randn(3, 2)).tolist()
        print(predict()[0] * 2)
        runpy.run_path("mine.py", {"predict": predict})
    """
    write(tmp_path, "site-packages/launcher.py", launcher)
    write(tmp_path, "mine.py", "total = sum(map(sum, predict()))")
    done = watch(tmp_path, "-m", "launcher", env=with_path(tmp_path / "site-packages"))
    places = [line.split()[0] for line in done.stderr.splitlines() if "BNF001" in line]
    assert places == ["mine.py:1:22:", "site-packages/launcher.py:3:12:"]


def test_a_torch_that_cannot_be_watched_is_an_error_and_the_program_runs(tmp_path):
    write(tmp_path, "torch.py", "")
    write(tmp_path, "main.py", "import torch; print('ran')")
    done = watch(tmp_path, "main.py")
    assert (done.returncode, done.stdout) == (2, "ran\n")
    assert "error: torch: cannot be watched" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the program"),
        (["-m"], "name the program"),
        (["python", "main.py"], "there is no file 'python'"),
        (["--select", "BNF999", "main.py"], "unknown rule code"),
        (["--output-file", "main.py", "main.py"], "is source code"),
        (["--output-file", "missing/out.json", "main.py"], "cannot be written"),
        (["cells.ipynb"], "with bnfold.watch():"),
        (["broken/main.py"], "not valid TOML"),
    ],
)
def test_bad_input_is_refused_before_the_program_runs(tmp_path, arguments, message):
    for name in "main.py", "broken/main.py", "cells.ipynb":
        write(tmp_path, name, "print('ran')")
    write(tmp_path, "broken/pyproject.toml", "[tool.bnfold")
    done = watch(tmp_path, *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr
