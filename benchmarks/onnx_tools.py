"""Run each ONNX tool as its own process, and measure its CPU time and peak memory."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_LOAD = """
import onnx_ir as ir
model = ir.load(source)
"""
_OPTIMISE = """
import onnxscript.optimizer
onnxscript.optimizer.optimize(model)
"""
_SAVE = """
data = Path(out).name + ".data" if Path(source + ".data").exists() else None
ir.save(model, out, external_data=data)
"""
_RUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.optimized_model_filepath = out
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
onnxruntime.InferenceSession(source, options)
"""
_SCRIPTS = {
    "onnx-ir load and save": _LOAD + _SAVE,
    "onnxscript": _LOAD + _OPTIMISE + _SAVE,
    "ONNX Runtime": _RUNTIME,
}
_COMMANDS = {
    "bnfold": ["bnfold", "--no-verify"],
    "bnfold verified": ["bnfold", "--no-bench"],
    "onnxsim": ["onnxsim"],
    "onnxslim": ["onnxslim"],
    "onnxslim --model-check": ["onnxslim", "--model-check"],
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def run_tool(tool: str, source: Path, out: Path, *more_flags: str) -> Cost:
    if tool in _SCRIPTS:
        preamble = "import sys; from pathlib import Path; source, out = sys.argv[1:]"
        command = [sys.executable, "-c", preamble + _SCRIPTS[tool], source, out]
    else:
        program, *flags = _COMMANDS[tool]
        command = [Path(sys.executable).with_name(program), source, out, *flags, *more_flags]
    for earlier in out.parent.glob(f"{out.name}*"):
        earlier.unlink()
    # A child's peak memory starts at its parent's, so a small process starts the tool.
    measured = subprocess.run(
        [sys.executable, __file__, *command], capture_output=True, text=True, check=True
    )
    return Cost(*map(float, measured.stdout.split()))


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for row in header, ["---"] * len(header), *rows:
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


if __name__ == "__main__":
    _, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
    print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
    sys.exit(os.waitstatus_to_exitcode(status))
