"""Set bnfold beside onnxsim and onnxslim, alone and after each, in ONNX Runtime and OpenVINO.

python benchmarks/real_files.py CACHE_DIR [NAME ...]           trained files that others exported
python benchmarks/real_files.py CACHE_DIR --zoo [NAME ...]     the zoo's networks
python benchmarks/real_files.py CACHE_DIR --series [NAME ...]  networks with layers in series
"""

import argparse
import filecmp
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ.update(
    ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1"
)  # read on import, here and in the tools

import numpy as np
import onnx
from onnx_tools import print_table, run_tool
from published import FILES
from runtimes import LOADS, RUNTIMES, Feed, Load, take_turns

from bnfold.errors import first_line

OPSET = 14
ORIGINAL, CONTROL, PLAIN, CONVERTED, SIMPLIFY = (
    "original",
    "control",
    "bnfold",
    f"`--opset {OPSET}`",
    "`--simplify`",
)
AFTER = {"onnxsim": "onnxsim, bnfold", "onnxslim": "onnxslim, bnfold"}
COLUMNS = [CONTROL, PLAIN, CONVERTED, *AFTER, *AFTER.values(), SIMPLIFY]
TOLERANCE = 1e-3
FLOOR, GAIN = 0.97, 1.1


@dataclass
class Result:
    """One model's variants in one runtime."""

    seconds: dict[str, np.ndarray] = field(default_factory=dict)
    """Each round's time, for the variants that ran and were right."""
    errors: dict[str, float] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)

    def speedup(self, variant: str, over: str = ORIGINAL) -> float:
        """The median of the rounds' ratios. NaN, which meets no target, if either was not timed."""
        if variant not in self.seconds or over not in self.seconds:
            return np.nan
        return float(np.median(self.seconds[over] / self.seconds[variant]))

    def has(self, variant: str) -> bool:
        return variant in self.seconds or variant in self.faults

    def over_peers(self, variant: str) -> float:
        better = max(
            (peer for peer in AFTER if peer in self.seconds), key=self.speedup, default=ORIGINAL
        )
        return self.speedup(variant, better)

    def cell(self, variant: str) -> str:
        if variant in self.seconds:
            return (
                "same"
                if self.seconds[variant] is self.seconds[ORIGINAL]
                else f"{self.speedup(variant):.2f}"
            )
        return (
            "" if variant not in self.faults else "differs" if variant in self.errors else "fails"
        )


def opset_of(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def affine_counts(model: onnx.ModelProto) -> tuple[int, int]:
    """The main graph's BatchNorms, and its Add, Sub, Mul and Div of a float tensor and a constant.

    Arithmetic that bnfold cannot fold counts too. A layer's bias and arithmetic on shapes do not.
    """
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {
        value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)
    }
    constants = {"", *(tensor.name for tensor in graph.initializer)}
    from_data = {value.name for value in graph.input} - constants
    layer_outputs, arithmetic = set(), 0
    for node in graph.node:
        inputs = set(node.input)
        if inputs <= constants:
            constants.update(node.output)
        elif inputs & from_data and node.op_type not in ("Shape", "Size"):
            from_data.update(node.output)
            if node.op_type in ("Conv", "ConvTranspose", "MatMul") or (
                node.op_type == "Identity" and inputs & layer_outputs
            ):
                layer_outputs.update(node.output)
            elif node.op_type in ("Add", "Sub", "Mul", "Div") and inputs & constants:
                is_bias = node.op_type == "Add" and bool(inputs & layer_outputs)
                is_integer = types.get(node.output[0]) in (
                    onnx.TensorProto.INT32,
                    onnx.TensorProto.INT64,
                )
                arithmetic += not is_bias and not is_integer
    return sum(node.op_type == "BatchNormalization" for node in graph.node), arithmetic


def feed_for(model: onnx.ModelProto, given: tuple | None) -> Feed:
    weights, rng = {tensor.name for tensor in model.graph.initializer}, np.random.default_rng(0)
    ports = [port for port in model.graph.input if port.name not in weights]
    given = given or [
        tuple(size.dim_value for size in port.type.tensor_type.shape.dim) for port in ports
    ]
    values = [
        rng.standard_normal(item, np.float32) if isinstance(item, tuple) else item for item in given
    ]
    return {port.name: value for port, value in zip(ports, values, strict=True)}


def make_variants(
    source: Path, is_older: bool, folder: Path
) -> tuple[dict[str, Path], dict[str, str]]:
    """The file that each tool wrote, and the last words of the tools that failed."""
    paths, faults = {ORIGINAL: source, CONTROL: source}, {}
    convert = ("--opset", str(OPSET)) if is_older else ()

    def make(variant: str, tool: str, start: str, *flags: str) -> None:
        if start not in paths:
            return
        out = folder / f"{COLUMNS.index(variant)}.onnx"
        kept = (
            source.with_suffix(f".{tool}-{version(tool)}.onnx") if tool in AFTER else out
        )  # only bnfold runs anew
        try:
            if not kept.exists():
                run_tool(tool, paths[start], out, *flags)
                out.replace(kept)
            paths[variant] = kept
        except subprocess.CalledProcessError as error:
            faults[variant] = error.stderr.strip().rpartition("\n")[2]

    alone = [(peer, peer, ORIGINAL) for peer in AFTER]
    alone += [(SIMPLIFY, "bnfold", ORIGINAL, "--simplify", *convert), (PLAIN, "bnfold", ORIGINAL)]
    after = [(variant, "bnfold", peer, *convert) for peer, variant in AFTER.items()]
    after += [(CONVERTED, "bnfold", ORIGINAL, *convert)] if is_older else []
    with ThreadPoolExecutor(2) as pool:
        for jobs in alone, after:
            list(pool.map(lambda job: make(*job), jobs))
    return paths, faults


def worst_error(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    """The largest change of an output, as a share of its largest value."""
    if [array.shape for array in expected] != [array.shape for array in actual]:
        return np.inf
    return np.max(
        [abs(a - e).max() / (abs(e).max() or 1) for e, a in zip(expected, actual, strict=True)]
    )


def measure(
    load: Load, paths: dict[str, Path], feed: Feed, seconds: float, faults: dict[str, str]
) -> Result:
    result, runs, outputs, twins = Result(faults=dict(faults)), {}, {}, {}
    for variant, path in paths.items():
        twin = next(
            (other for other in runs if filecmp.cmp(paths[other], path, shallow=False)), None
        )
        if twin and variant != CONTROL:  # equal files are timed once
            twins[variant] = twin
            continue
        try:
            run = load(path, feed)
            outputs[variant] = run()
        except Exception as error:  # each runtime has exceptions of its own
            if variant == ORIGINAL:
                return Result(faults={ORIGINAL: first_line(error)})
            result.faults[variant] = first_line(error)
            continue
        result.errors[variant] = worst_error(outputs[ORIGINAL], outputs[variant])
        if result.errors[variant] <= TOLERANCE:
            runs[variant] = run
        else:
            result.faults[variant] = f"its outputs differ by {result.errors[variant]:.0e}"

    rng = np.random.default_rng(0)
    rounds = [take_turns(list(runs.values()), seconds / LOADS, rng)]
    for _ in range(LOADS - 1):
        runs.update(
            {variant: load(paths[variant], feed) for variant in rng.permutation(list(runs))}
        )
        for run in runs.values():
            run()  # the first call allocates, and compiles for the shapes
        rounds.append(take_turns(list(runs.values()), seconds / LOADS, rng))
    result.seconds = dict(zip(runs, np.concatenate(rounds).T, strict=True))
    result.seconds |= {variant: result.seconds[twin] for variant, twin in twins.items()}
    return result


def print_speedups(runtime: str, results: dict[str, Result]) -> None:
    columns = [
        column for column in COLUMNS if any(result.has(column) for result in results.values())
    ]
    rows = []
    for name, result in results.items():
        latency = f"{1e3 * np.median(result.seconds[ORIGINAL]):.3g}" if result.seconds else "fails"
        rows.append([name, latency, *map(result.cell, columns)])
    errors = [
        [r.errors[column] for r in results.values() if column in r.errors] for column in columns
    ]
    rows.append(["Worst error", "", *(f"{np.max(found):.0e}" if found else "" for found in errors)])
    print_table([runtime, "Original, ms", *columns], rows)


def floor_row(target: str, speedups: dict[str, float]) -> list[object]:
    misses = [f"{name} {ratio:.3f}" for name, ratio in speedups.items() if not ratio >= FLOOR]
    measured = (
        "; ".join(misses).replace(" nan", " not timed")
        or f"lowest {min(speedups.values(), default=np.nan):.2f}"
    )
    return [
        f"{target}: never under {FLOOR}×",
        measured,
        "met" if speedups and not misses else "not met",
    ]


def print_targets(results: dict[str, dict[str, Result]], with_arithmetic: list[str]) -> None:
    rows = []
    for runtime, by_name in results.items():
        ran = {name: result for name, result in by_name.items() if result.seconds}
        alone = {
            f"{name} ({v})": r.speedup(v)
            for name, r in ran.items()
            for v in (PLAIN, CONVERTED)
            if r.has(v)
        }
        after = {
            f"{name} ({peer})": r.speedup(variant, peer)
            for name, r in ran.items()
            for peer, variant in AFTER.items()
            if peer in r.seconds
        }
        rows.append(floor_row(f"{runtime}, over the original", alone))
        rows.append(floor_row(f"{runtime}, after another tool, over that tool", after))
    by_name, peers = results["ONNX Runtime"], "ONNX Runtime, over the better other tool"
    gains = {
        name: r.over_peers(CONVERTED if r.has(CONVERTED) else PLAIN) for name, r in by_name.items()
    }
    if with_arithmetic:
        wins = sum(gains[name] >= GAIN for name in with_arithmetic)
        each = "; ".join(f"{name} {gains[name]:.2f}" for name in with_arithmetic).replace(
            " nan", " not timed"
        )
        target = f"{peers}: {GAIN}× on half of the files with affine arithmetic"
        verdict = "met" if 2 * wins >= len(with_arithmetic) else "not met"
        rows.append([target, f"{wins} of {len(with_arithmetic)}: {each}", verdict])
    rows.append(
        floor_row(
            f"{peers}, with {SIMPLIFY}",
            {name: r.over_peers(SIMPLIFY) for name, r in by_name.items()},
        )
    )
    print_table(["Target", "Measured", ""], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cache", type=Path)
    parser.add_argument("names", nargs="*", help="default: all")
    for flag, module in ("--zoo", "zoo"), ("--series", "series_networks"):
        parser.add_argument(flag, dest="networks", action="store_const", const=module)
    parser.add_argument(
        "--seconds", type=float, default=3, help="least time to measure one model in one runtime"
    )
    given = parser.parse_intermixed_args()
    zoo = import_module(given.networks) if given.networks else None
    known = zoo.NETWORKS if zoo else list(FILES)
    if unknown := set(given.names) - set(known):
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(known)}")
    given.cache.mkdir(parents=True, exist_ok=True)
    sources = {
        name: zoo.exported(name, given.cache) if zoo else FILES[name].download(given.cache)
        for name in given.names or known
    }

    results, facts, with_arithmetic = {runtime: {} for runtime in RUNTIMES}, [], []
    for name, source in sources.items():
        model = onnx.load(source)
        feed, counts = (
            feed_for(model, None if zoo else FILES[name].inputs),
            affine_counts(model),
        )
        facts.append([name, "zoo" if zoo else FILES[name].task, opset_of(model), *counts])
        if any(counts) and not zoo:
            with_arithmetic.append(name)
        with TemporaryDirectory(dir=given.cache) as folder:
            paths, faults = make_variants(source, opset_of(model) < OPSET, Path(folder))
            for runtime, load in RUNTIMES.items():
                result = results[runtime][name] = measure(load, paths, feed, given.seconds, faults)
                print(
                    name,
                    runtime,
                    {column: result.cell(column) for column in COLUMNS},
                    file=sys.stderr,
                )

    print_table(["Model", "Task", "Opset", "BatchNorms", "Constant Add, Sub, Mul, Div"], facts)
    for runtime, by_name in results.items():
        print_speedups(runtime, by_name)
    print_targets(results, with_arithmetic)
    for runtime, by_name in results.items():
        for name, result in by_name.items():
            for variant, fault in result.faults.items():
                print(f"- {name}, {variant}, {runtime}: {fault}")


if __name__ == "__main__":
    main()
