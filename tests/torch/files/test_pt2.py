"""Opening `.pt2` files, and what in them needs --trust-pickle."""

import json
import math
import operator
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import bnfold
from tests.torch.files.test_sources import FACTORY, MODEL, STATE, Touches, X, fold_to, with_weights
from tests.torch.fold_support import Classifier, Net, assert_same, bn, conv, data, trained


def export_to(path, model, x=X, **options):
    torch.export.save(torch.export.export(model, (x,), **options), path)
    return path


@pytest.fixture(scope="module")
def program_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "model.pt2"
    return export_to(path, MODEL, dynamic_shapes=({0: Dim.AUTO, 2: Dim.AUTO},))


def test_fold_verify_and_bench_pt2_files(cli, program_file):
    outcome = cli(program_file, "-o", "folded.pt2", "--no-bench", "--input-shape", "1,3,11,8")
    assert outcome.code == 0
    assert_same(MODEL, torch.export.load("folded.pt2").module(), data(5, 3, 9, 8))
    assert cli("verify", program_file, "folded.pt2").code == 0
    timed = cli("bench", program_file, "folded.pt2", "--output-format", "json")
    assert len(timed.json["timings"]) == 1
    assert cli("verify", "folded.pt2", export_to("other.pt2", trained(Classifier(), 1))).code == 1
    cli(program_file, "--input-shape", "2,3,8,9").assert_refused("fails on the example")
    two_shapes = "--input-shape", "2,3", "--input-shape", "2"
    cli(program_file, *two_shapes).assert_refused("inputs are ['x']")


def test_ordinary_programs_need_no_flag(cli):
    def body(m, x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.c(x),))
        with torch.no_grad():
            y = torch.einsum("nchw,c->nhw", y, torch.tensor([1.0, 2, 3, 4]))
        y = nn.functional.interpolate(y, scale_factor=1.5)[y.flatten(1).sum(1) > 0]
        return {"boxes/all": y, "rest": [x[:, :, : x.shape[2] // 2] if x.shape[2] % 2 == 0 else x]}

    dynamic = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)
    model, x = trained(Net(body, c=conv(stride=2))), data(3, 4, 8, 10)
    torch.export.save(
        torch.export.export(model, (x,), dynamic_shapes=dynamic),
        "m.pt2",
        extra_files={"a": "b"},
    )
    assert "extra files" in fold_to("out.pt2", cli, "m.pt2")
    assert_same(model, torch.export.load("out.pt2").module(), x)


def rewritten(source, entry, change, target="edited.pt2"):
    """A copy of the archive in which `change` has been applied to the bytes of one entry."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        contents = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
        contents[entry] = change(contents.get(entry))
        for name, content in contents.items():
            new.writestr(f"model/{name}", content)
    return target


def test_pickled_example_inputs_need_the_flag(program_file, cli):
    torch.save(((X,), {"unused": Touches(Path("ran"))}), "inputs")
    entry = "data/sample_inputs/model.pt"
    path = rewritten(program_file, entry, lambda _: Path("inputs").read_bytes())
    cli(path).assert_refused("--trust-pickle")
    assert not Path("ran").exists()
    cli(path, "--trust-pickle")
    assert Path("ran").exists()


def replacing(old, new):
    def change(content):
        assert old.encode() in content
        return content.replace(old.encode(), new.encode(), 1)

    return change


def layout_with(context, kind="builtins.dict"):
    def change(content):
        program = json.loads(content)
        signature = program["graph_module"]["module_call_graph"][0]["signature"]
        signature["out_spec"] = json.dumps(
            [1, {"type": kind, "context": context, "children_spec": []}]
        )
        return json.dumps(program)

    return change


def edited(edit):
    def change(content):
        program = json.loads(content)
        edit(program["graph_module"])
        return json.dumps(program)

    return change


def with_source(name):
    return edited(
        lambda module: module["graph"]["nodes"][0]["metadata"].update(
            source_fn_stack=f"a,relu;b,{name}"
        )
    )


def with_guard(guard):
    return lambda content: json.dumps(json.loads(content) | {"guards_code": [guard]})


def annotated_keyword(module):
    signature = module["module_call_graph"][0]["signature"]
    layout = json.loads(signature["in_spec"])
    layout[1]["children_spec"][1]["context"] = '["x: torch.hub"]'
    signature.update(in_spec=json.dumps(layout), forward_arg_names=None)


GRAPH = "models/model.json"
CODE_IN = {
    "a library": ("data/aotinductor/model/model.so", lambda _: b""),
    "old weights": ("data/weights/model.pt", lambda _: b""),
    "a pickled weight": (
        "data/weights/model_weights_config.json",
        replacing('pickle": false', 'pickle": true'),
    ),
    "a custom object": (
        "data/weights/model_weights_config.json",
        replacing('"weight_0"', '"custom_obj_0"'),
    ),
    "a size": (GRAPH, replacing('"expr_str": "', '"expr_str": "print(1) or ')),
    "a string in a size": (GRAPH, replacing('"expr_str": "', '"expr_str": "Max(\'print(1)\'), ')),
    "a guard": (GRAPH, with_guard("print(1)")),
    "half a guard": (GRAPH, with_guard("L['x'].size()[0] >=")),
    "keywords in a guard": (GRAPH, with_guard("max(1, 2, **L['x']) == 2")),
    "unpacking in a guard": (GRAPH, with_guard("max(*L['x']) == 2")),
    "a call of a number in a guard": (GRAPH, with_guard("inf(1)")),
    "an attribute of a function": (GRAPH, with_source("torch.save.__class__")),
    "an attribute of an operator": (GRAPH, with_source("torch.ops.aten.add.op")),
    "an attribute in a size": (GRAPH, replacing('"expr_str": "', '"expr_str": "oo.n() + ')),
    "a call of an input": (GRAPH, with_guard("L['x'] (1)")),
    "a call of a result": (GRAPH, with_guard("(L['x'])()")),
    "a method of an input": (GRAPH, with_guard("L['x'].zero_()")),
    "a line end in a size": (GRAPH, replacing('"expr_str": "', '"expr_str": "\\n')),
    "a size that is no expression": (GRAPH, replacing('"expr_str": "', '"expr_str": "import ')),
    "a function": (GRAPH, replacing("torch.ops.aten.tanh.default", "torch.hub.list")),
    "a builtin": (GRAPH, replacing("torch.ops.aten.tanh.default", "torch.ops.aten.save.default")),
    "a file reader": (
        GRAPH,
        replacing("torch.ops.aten.tanh.default", "torch.ops.aten.from_file.default"),
    ),
    "an argument name": (
        GRAPH,
        replacing('"forward_arg_names": ["x"', '"forward_arg_names": ["x=print(1)"'),
    ),
    "a parameter name": (GRAPH, replacing('"head.bias"', '"head.a\\"), print(1), (\\"b"')),
    "text for a size": (GRAPH, replacing('"hint": {"as_int": 2}', '"hint": {"as_int": "pi.n"}')),
    "a keyword": (GRAPH, edited(annotated_keyword)),
    "a member of the program": (GRAPH, replacing('"head.bias"', '"graph.print_tabular"')),
    "a member of a module": (GRAPH, replacing('"head.bias"', '"head._parameters.clear"')),
    "a member of a tensor": (GRAPH, replacing('"head.bias"', '"head.weight.numpy"')),
    "an extension": (GRAPH, with_source("#space:name")),
    "a lazy import": (GRAPH, with_source("torch.ao.absent")),
    "a foreign module": (GRAPH, with_source("torch.os.system")),
    "a method of torch.ops": (GRAPH, with_source("torch.ops.load_library")),
    "the inside of an operator": (GRAPH, with_source("torch.ops.aten.add.Tensor._op")),
    "an enum": (GRAPH, layout_with('[{"__enum__": true, "fqn": "this:s", "name": "a"}]')),
    "a defaultdict": (GRAPH, layout_with({"default_factory_module": "this"})),
}


@pytest.mark.parametrize("part", CODE_IN)
def test_each_part_that_could_run_code_needs_the_flag(part, program_file, cli):
    cli(rewritten(program_file, *CODE_IN[part])).assert_refused("--trust-pickle")


@pytest.mark.parametrize(
    ("holder", "path"),
    [
        (torch, "torch"),
        (torch, "torchvision"),
        (nn, "torch.nn"),
        (torch._ops, "torch._ops"),
        (torch.ops, "torch.ops"),
        (torch.ops.aten, "torch.ops.aten"),
        (torch.Tensor, "torch.Tensor"),
        (operator, "_operator"),
        (math, "math"),
    ],
)
def test_a_source_stack_is_not_followed_to_other_objects(
    holder, path, program_file, cli, monkeypatch
):
    reads = []
    probe = type("Probe", (), {"touched": property(reads.append)})()
    monkeypatch.setattr(holder, "probe", probe, raising=False)
    file = rewritten(program_file, GRAPH, with_source(f"{path}.probe.touched"))
    cli(file).assert_refused("source_fn_stack")
    assert not reads
    torch.export.load(file)  # this shows that PyTorch would have followed the name
    assert reads


def test_a_subgraph_named_like_a_method_needs_the_flag(cli):
    model = Net(lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    export_to("plain.pt2", model)
    change = replacing('"name": "true_graph_0"', '"name": "to_folder"')
    cli(rewritten("plain.pt2", GRAPH, change)).assert_refused("'to_folder', which can run code")


def test_a_strict_export_keeps_its_source_stacks(cli):
    def body(m, x):
        y = nn.functional.gelu(m.inner(x)).mul(2) + torch.ops.aten.relu.default(x.flatten(1)[:, :1])
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (torch.einsum("ab->ba", y),))

    export_to("m.pt2", Net(body, inner=nn.Linear(8, 8)), X[0, 0], strict=True)
    fold_to("out.pt2", cli, "m.pt2")
    nodes = torch.export.load("out.pt2").graph.nodes
    stacks = [node.meta.get("source_fn_stack", ()) for node in nodes]
    assert torch.einsum in {source for stack in stacks for _, source in stack}


@pytest.mark.parametrize("trust", [[], ["--trust-pickle"]])
def test_a_flipped_bit_is_refused(trust, program_file, cli):
    torch.save(STATE, "w.pt")
    for source, target in (program_file, "m.pt2"), ("w.pt", "w.pt"):
        content = bytearray(Path(source).read_bytes())
        content[content.index(STATE["head.weight"].numpy().tobytes()) + 2] ^= 64
        Path(target).write_bytes(content)
    for model in ["m.pt2"], [FACTORY, "--weights", "w.pt"], ["w.pt"]:
        cli(*model, *trust).assert_refused("does not match its checksum")


def test_weights_saved_without_checksums_open(cli, request):
    torch.serialization.set_crc32_options(False)
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.save(STATE, "w.pt")
    with zipfile.ZipFile("w.pt") as archive:
        assert archive.testzip()
    assert_same(MODEL, with_weights(cli, "w.pt")[0], X)


def test_a_rezipped_program_opens_and_a_broken_one_is_refused(program_file, cli):
    fold_to("out.pt2", cli, rewritten(program_file, GRAPH, bytes, "rezipped.pt"))
    assert_same(MODEL, torch.export.load("out.pt2").module(), X)
    cli(rewritten(program_file, GRAPH, lambda content: content[:-9])).assert_refused("damaged")


def test_of_the_modules_that_a_file_names_only_transformers_outputs_are_imported(
    program_file, cli, tmp_path, monkeypatch
):
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers" / "__init__.py").touch()
    modules = ["transformers.modeling_outputs", "transformers.commands", "mine"]
    monkeypatch.syspath_prepend(tmp_path)
    for name in "transformers", *modules:  # restored after the test, present or not
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    for name in modules:
        (tmp_path / f"{name.replace('.', '/')}.py").touch()
    for name in modules:
        change = layout_with("[]", f"{name}.Absent")
        cli(rewritten(program_file, GRAPH, change)).assert_refused("import that package")
    assert [name for name in modules if name in sys.modules] == ["transformers.modeling_outputs"]


def test_a_program_without_an_example_gets_one_of_its_sizes(tmp_path):
    model = trained(nn.Sequential(conv(), bn()))
    program = torch.export.export(model, (data(2, 4, 5, 5),), dynamic_shapes=({0: Dim.AUTO},))
    program.example_inputs = None
    result = bnfold.fold(program, bench=False)
    assert result.report.verification.verdict == "passed"
    assert_same(model, result.model.module(), data(3, 4, 5, 5))


def test_a_program_in_training_mode_exits_1(cli):
    export_to("m.pt2", trained(nn.Sequential(conv(), bn())).train(), data(2, 4, 5, 5))
    outcome = cli("m.pt2", "-o", "out.pt2")
    assert outcome.code == 1 and "training mode" in outcome.out and not Path("out.pt2").exists()
    assert cli("m.pt2", "-o", "out.pt2", "--force-eval", "--no-bench").code == 0
