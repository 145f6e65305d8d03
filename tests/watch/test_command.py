"""The program runs as under `python`, and the report comes in the linter's forms."""

import json
import os
import signal
import subprocess

import pytest

from tests.watch.support import ENVIRONMENT, WATCH, python, watch, write

SELF_PORTRAIT = """
    import os, pickle, signal, sys, traceback
    class Mine: pass
    print(sys.argv, sys.orig_argv[1:], __name__, __file__, __spec__ and __spec__.name, sys.path, sorted(globals()))
    print(sorted(sys.modules), len(traceback.extract_stack()), pickle.dumps(Mine()), sys.stdin.read())
    print([signal.getsignal(number) for number in (2, 15)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
    print("to stderr", file=sys.stderr)
"""
BUG = """
    import torch
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
    print("own output", len(model(torch.randn(3, 2)).tolist()), flush=True)
"""


def outcome(done):
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("start", [["app/main.py"], ["-m", "app.main"], ["-mapp.main"], ["app"]])
def test_the_program_sees_what_it_would_under_python(tmp_path, start):
    write(tmp_path, "app/main.py", SELF_PORTRAIT.replace("sys.orig_argv[1:], ", ""))
    write(tmp_path, "app/__main__.py", SELF_PORTRAIT)
    arguments = [*start, "--help", "-m", "--", "--output-format", "a b"]
    plain = python(tmp_path, *arguments, input="typed")
    assert plain.returncode == 0
    assert outcome(watch(tmp_path, *arguments, input="typed")) == outcome(plain)


@pytest.mark.parametrize(
    "text",
    ["raise SystemExit(7)", "raise SystemExit('why')", "1 / 0", "def (", "raise KeyboardInterrupt"],
)
def test_a_failure_is_the_programs_own(tmp_path, text):
    write(tmp_path, "main.py", text)
    plain = python(tmp_path, "main.py")
    assert plain.returncode != 0
    assert outcome(watch(tmp_path, "main.py")) == outcome(plain)


def test_another_sitecustomize_still_runs(tmp_path):
    write(tmp_path, "site/sitecustomize.py", "mark = 'mine'")
    write(tmp_path, "main.py", "import sys; print(sys.modules['sitecustomize'].mark)")
    paths = os.pathsep.join([str(tmp_path / "site"), ENVIRONMENT["PYTHONPATH"]])
    assert outcome(watch(tmp_path, "main.py", env=ENVIRONMENT | {"PYTHONPATH": paths})) == (
        0,
        "mine\n",
        "",
    )


def started(folder, text):
    write(folder, "main.py", text)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(
        [*WATCH, "main.py"], cwd=folder, env=ENVIRONMENT, start_new_session=True, **pipes
    )
    process.stdout.readline()
    return process


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_arrives_once(tmp_path, send, number):
    text = f"""
        import signal, time
        got = []
        signal.signal({int(number)}, lambda *_: got.append(1))
        print(flush=True)
        while not got:
            time.sleep(0.01)
        time.sleep(0.5)
        print(len(got))
    """
    process = started(tmp_path, text)
    send(process.pid, number)
    assert (process.communicate(timeout=60), process.returncode) == (("1\n", ""), 0)


def test_a_killed_command_takes_the_program_with_it(tmp_path):
    process = started(tmp_path, "import time; time.sleep(0.5); print(flush=True); time.sleep(300)")
    process.kill()
    assert process.communicate(timeout=60) == (
        "",
        "",
    )  # the pipes close only when the program has ended


def test_a_killed_program_still_gets_its_report(tmp_path):
    process = started(tmp_path, f"{BUG}    import time; time.sleep(300)")
    (tmp_path / "main.py").write_text(
        "# bnfold: ignore\n" * 9
    )  # an edit during the run changes nothing
    process.terminate()
    assert process.communicate(timeout=60)[1].startswith(
        "\nmain.py:3:25: BNF001 `model` ran in train mode"
    )
    assert process.returncode == -signal.SIGTERM


def test_json_goes_to_its_own_file_and_settings_hold(tmp_path):
    for name in "main", "legacy/old", "quiet/other":
        write(tmp_path, f"{name}.py", BUG)
    write(tmp_path, "main.py", f"{BUG}    import quiet.other, legacy.old, os; os.chdir('quiet')")
    write(tmp_path, "pyproject.toml", "[tool.bnfold.lint]\nexclude = ['legacy/']")
    write(tmp_path, "quiet/pyproject.toml", "[tool.bnfold.lint]\nignore = ['BNF001']")
    done = watch(tmp_path, "--output-format=json", "--output-file", "out.json", "main.py")
    assert outcome(done) == (1, "own output 3\n" * 3, "")
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["command"], report["errors"]) == ("watch", [])
    # A mistake in an excluded file is reported at the line that leads there.
    assert [(f["path"], f["line"], f["count"]) for f in report["findings"]] == [
        ("main.py", 3, 1),
        ("main.py", 4, 1),
    ]


def test_a_failing_program_keeps_its_status_and_gets_annotations(tmp_path):
    write(tmp_path, "main.py", f"{BUG}    import sys; sys.stderr.write('50%'); sys.exit(3)")
    done = watch(tmp_path, "--output-format", "github", "main.py")
    assert (done.returncode, done.stdout) == (3, "own output 3\n")
    assert done.stderr.startswith("50%\n::error file=main.py,line=3,col=25,title=BNF001::")


def test_processes_that_the_program_starts_are_watched(tmp_path):
    write(tmp_path, "work.py", BUG)
    write(
        tmp_path,
        "main.py",
        "import subprocess, sys; subprocess.run([sys.executable, 'work.py'], check=True)",
    )
    done = watch(tmp_path, "main.py")
    assert (done.returncode, done.stderr.split()[:2]) == (1, ["work.py:3:25:", "BNF001"])


def test_an_installed_package_is_reported_only_if_none_of_the_users_code_runs(tmp_path):
    launcher = """
        import runpy, torch
        def predict():
            return torch.nn.BatchNorm1d(2)(torch.randn(3, 2)).tolist()
        print(len(predict()[0] * 2))
        runpy.run_path("mine.py", {"predict": predict})
    """
    write(tmp_path, "site-packages/launcher.py", launcher)
    write(tmp_path, "mine.py", "total = sum(map(sum, predict()))")
    paths = os.pathsep.join([str(tmp_path / "site-packages"), ENVIRONMENT["PYTHONPATH"]])
    done = watch(tmp_path, "-m", "launcher", env=ENVIRONMENT | {"PYTHONPATH": paths})
    places = [line.split()[0] for line in done.stderr.strip().splitlines()]
    assert places == ["mine.py:1:22:", "site-packages/launcher.py:3:12:"]


def test_a_torch_that_cannot_be_watched_is_an_error_and_the_program_runs(tmp_path):
    write(tmp_path, "torch.py", "")
    write(tmp_path, "main.py", "import torch; print('ran')")
    done = watch(tmp_path, "main.py")
    assert (done.returncode, done.stdout) == (2, "ran\n")
    assert done.stderr.startswith("error: main.py: could not be watched")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the program"),
        (["-m"], "name the program"),
        (["python", "main.py"], "there is no file 'python'"),
        (["--select", "BNF999", "main.py"], "unknown rule code"),
        (["--output-file", "main.py", "main.py"], "is source code"),
        (["--output-file", "missing/out.json", "main.py"], "cannot be written"),
        (["broken/main.py"], "not valid TOML"),
    ],
)
def test_bad_input_is_refused_before_the_program_runs(tmp_path, arguments, message):
    for name in "main.py", "broken/main.py":
        write(tmp_path, name, "print('ran')")
    write(tmp_path, "broken/pyproject.toml", "[tool.bnfold")
    done = watch(tmp_path, *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr
