"""Every block takes and returns what it did, on calls that no example made, or it raises."""

import os
from enum import Enum
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import Sequential
from torch.nn import functional as F

import bnfold
from tests.torch.fold_support import (
    IMAGE,
    Headed,
    Net,
    RepBlock,
    assert_same,
    bn,
    conv,
    count,
    randomised,
    reasons,
)

X = torch.randn(IMAGE, generator=torch.Generator().manual_seed(0))


class Mode(Enum):
    PLAIN = 1
    RAW = 2


def block(forward, **methods):
    """A module with this forward and these methods, and with parts to use in them."""
    model = type("Block", (nn.Module,), {"forward": forward, **methods})()
    model.c, model.b = conv(), bn()
    model.norms = nn.ModuleList([bn(), bn()])
    model.table = nn.ModuleDict({"a": bn(), "b": bn()})
    model.steps = Sequential(conv(), bn(), nn.Tanh())
    model.norm0, model.norm1 = bn(), bn()
    model.calls = 0
    model.history = []
    model.is_raw = False
    model.order = ["c", "b"]
    return randomised(model)


def fold(model, *args, **options):
    return bnfold.fold(model, args, bench=False, **options)


def optional(self, x, skip=None):
    y = self.c(x)
    return self.b(y if skip is None else y + skip)


def repeated(self, x, times):
    for _ in range(times):
        x = self.c(x)
    return self.b(x)


def tapped(self, x, taps=()):
    found = []
    for index, step in enumerate(self.steps):
        x = step(x)
        if index in taps:
            found.append(x)
    return [x, *found]


def by_keywords(self, x, **options):
    y = self.c(x)
    return y if options.get("raw") else self.b(y)


def by_state(self, x):
    self.calls += 1
    y = self.c(x)
    return y if self.calls > 1 else self.b(y)


def by_many_flags(self, x, flags):
    y = self.c(x)
    return y if sum(bool(flags[index]) for index in range(12)) == 7 else self.b(y)


def by_a_helper(self, x, raw=False):
    def finish(module, y):
        return y if raw else module.b(y)

    return finish(self, self.c(x))


def by_numpy(self, x, limit):
    y = self.c(x)
    return y if np.clip(limit, 0, 9) > 5 else self.b(y)


def by_lookup(self, x, extras):
    y = self.c(x)
    return self.b(y) if extras.get("skip") is None else y


def either(test):
    return lambda self, x, arg=None: self.c(x) if test(x, arg) else self.b(self.c(x))


# name: (forward, the example's further arguments, other arguments)
BRANCHES = {
    "size": (either(lambda x, _: x.shape[0] == 1), (), (X[:1],)),
    "int of a size": (
        either(lambda x, _: int(x.shape[-1]) // 100 > 0),
        (),
        (X.repeat(1, 1, 1, 13),),
    ),
    "length": (either(lambda x, _: len(x) == 1), (), (X[:1],)),
    "value": (either(lambda x, _: x.mean() > 5), (), (X + 9,)),
    "item": (either(lambda x, _: x.max().item() > 9), (), (X + 9,)),
    "is True": (either(lambda _, arg: arg is True), (False,), (X, True)),
    "enum": (either(lambda _, arg: arg is Mode.RAW), (Mode.PLAIN,), (X, Mode.RAW)),
    "string": (either(lambda _, arg: arg in {"raw"}), ("plain",), (X, "raw")),
    "class": (either(lambda _, arg: isinstance(arg, list)), (1,), (X, [])),
    "type": (either(lambda _, arg: type(arg) is list), (1,), (X, [])),
    "str": (either(lambda _, arg: str(arg) == "7"), (1,), (X, 7)),
    "f-string": (either(lambda _, arg: f"task{arg}" == "task7"), (1,), (X, 7)),
    "optional": (optional, (), (X, X)),
    "loop": (repeated, (1,), (X, 3)),
    "taps": (tapped, (), (X, [0])),
    "list": (lambda self, x, n: self.norms[n](self.c(x)), (0,), (X, 1)),
    "dict": (lambda self, x, key: self.table[key](self.c(x)), ("a",), (X, "b")),
    "getattr": (lambda self, x, n=0: getattr(self, f"norm{n}")(self.c(x)), (), (X, 1)),
    "slice": (lambda self, x, n=3: self.steps[:n](x), (), (X, 1)),
    "starred": (lambda self, x, *more: self.b(sum(more, self.c(x))), (), (X, X)),
    "many flags": (by_many_flags, ([0] * 12,), (X, [1] * 7 + [0] * 5)),
    "helper": (by_a_helper, (), (X, True)),
    "numpy": (by_numpy, (1,), (X, 7)),
    "lookup": (by_lookup, ({},), (X, {"skip": 1})),
}


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("name", BRANCHES)
@torch.no_grad()
def test_a_path_that_the_example_did_not_take(name, is_inner):
    forward, example, other = BRANCHES[name]
    model = block(forward)
    result = fold(Headed(model) if is_inner else model, X, *example)
    folded = result.model.inner if is_inner else result.model
    torch.testing.assert_close(folded(*other), model(*other))
    kept = [each for each in result.report.kept if each.reason != "not-run"]
    assert [(each.reason, ".pt2" in each.hint) for each in kept] == [("other-path", True)]


def test_keywords():
    model = block(by_keywords)
    assert_same(partial(model, raw=True), partial(fold(model, X).model, raw=True), X)


def by_history(self, x):
    self.history.append(len(x))
    y = self.c(x)
    return y if len(self.history) > 3 else self.b(y)


@pytest.mark.parametrize("forward", [by_state, by_history])
def test_state_that_one_call_leaves_for_the_next(forward):
    model = block(forward)
    folded = fold(model, X).model
    for _ in range(5):
        assert_same(model, folded, X)


def padded(self, x, scale=None):
    if int(x.shape[-1]) % 2:
        x = F.pad(x, (0, 1))
    y = self.b(self.c(x))
    return y if scale is None or len(y) == 1 else y * scale


def checked(self, x):
    _, channels, height, _ = x.shape
    assert channels == 4
    if height < 2:
        raise ValueError(f"{height} is too small")
    return self.b(self.c(x))


HARMLESS = {
    "padding and scale": padded,
    "checks": checked,
    "numpy before": lambda self, x: self.b(self.c(torch.from_numpy(np.abs(x.numpy())))),
    "loop over the pair": lambda self, x, n=1: [self.b(self.c(x + i)) for i in range(n)],
    "whole block or none": lambda self, x: self.steps(x) if len(x) > 1 else x,
    "decorated": torch.no_grad()(lambda self, x: self.b(self.c(x))),
    "size of the result": lambda self, x: self.b(y := self.c(x)) / y.shape[-1],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_code_that_a_fold_does_not_depend_on(name):
    model = block(HARMLESS[name])
    result = fold(model, X)
    assert count("batch_norm", result.model, X) == 0
    assert_same(model, result.model, torch.randn(1, 4, 7, 7))


def pair_forward(self, x):
    return self.c(x) if self.is_raw else self.b(self.c(x))


def stage_by_stage(self, x):
    return [x := getattr(self, name)(x) for name in self.order]


def with_a_hook(self, x):
    seen = []
    with self.c.register_forward_hook(lambda *call: seen.append(call[2])):
        self(x)
    return seen[0]


def with_a_flag(self, x):
    self.is_raw = True
    result = self(x)
    self.is_raw = False
    return result


def after_loading(self, x):
    self.load_state_dict({name: tensor.clone() for name, tensor in self.state_dict().items()})
    return next(self.children())(x)


def after_a_lookup(self, x):
    scales = {len(x): 2}
    return next(part(x) for part in self.modules() if isinstance(part, nn.Conv2d) and scales)


def with_batch_statistics(self, x):
    self.b.train()
    result = self(x)
    self.b.eval()
    return result


METHODS = {
    "a norm in training mode": with_batch_statistics,
    "after loading weights": after_loading,
    "after code that is not followed": after_a_lookup,
    "names in a list": stage_by_stage,
    "modules": lambda self, x: list(self.modules())[1](x),
    "hook": with_a_hook,
    "flag": with_a_flag,
    "layer": lambda self, x: self.c(x).mean(),
    "norm": lambda self, x: self.b(x),
    "weight": lambda self, x: F.conv_transpose2d(x, self.c.weight),
    "weight by name": lambda self, x: F.conv2d(x, self.get_parameter("c.weight")),
    "children": lambda self, x: next(self.children())(x),
    "not followed": lambda self, x: {x.shape[0]: self.c(x)}[2],
}


@pytest.mark.parametrize("name", METHODS)
def test_another_method_at_any_depth(name):
    model = Sequential(Sequential(block(pair_forward, embed=METHODS[name]))).eval()
    assert_same(model[0][0].embed, fold(model, X).model[0][0].embed, X)


def loaded_and_run(self, state, batches):
    _missing, _unexpected = self.load_state_dict(state, strict=False)
    layers = [part for part in self.modules() if isinstance(part, nn.Conv2d)]
    return [layers[0](x) for x in batches]


def loaded_and_keyed(self, state, batches):
    self.load_state_dict(state, strict=False)
    found = {len(batches): batches[0]}
    for part in self.modules():
        if isinstance(part, nn.Conv2d):
            return [part(x) for x in found.values()]
    return []


@pytest.mark.parametrize("method", [loaded_and_run, loaded_and_keyed])
def test_a_method_that_loads_weights_and_then_runs_layers_that_it_does_not_name(method):
    model = type("Outer", (Headed,), {"probe": method})(block(pair_forward))
    result = fold(model, X)
    torch.testing.assert_close(result.model.probe({}, [X]), model.probe({}, [X]))


BY_NAME = {
    "named_modules": lambda self, x, name: dict(self.named_modules())[name](x),
    "_modules": lambda self, x, name: self._modules[name](x),
    "getattr": lambda self, x, name: getattr(self, name)(x),
    "get_submodule": lambda self, x, name: self.get_submodule(name)(x),
}


@pytest.mark.parametrize("way", BY_NAME)
def test_a_method_that_runs_the_layer_that_its_caller_names(way):
    model = block(pair_forward, run=BY_NAME[way])
    torch.testing.assert_close(fold(model, X).model.run(X, "c"), model.run(X, "c"))


@pytest.mark.parametrize("way", ["named_modules", "get_submodule"])
def test_a_method_that_runs_a_layer_of_an_inner_block_by_name(way):
    model = type("Outer", (Headed,), {"run": BY_NAME[way]})(block(pair_forward))
    torch.testing.assert_close(fold(model, X).model.run(X, "inner.c"), model.run(X, "inner.c"))


def test_a_method_that_reads_the_weight_that_its_caller_names():
    model = block(pair_forward, run=lambda self, x, name: F.conv2d(x, self.get_parameter(name)))
    torch.testing.assert_close(fold(model, X).model.run(X, "c.weight"), model.run(X, "c.weight"))


def test_a_method_that_gets_its_data_from_a_loader():
    def evaluate(self):
        self.load_state_dict(self.state_dict())
        return [next(self.children())(x) for x in self.loader]

    model = block(pair_forward, evaluate=evaluate, loader=torch.utils.data.DataLoader(X))
    torch.testing.assert_close(fold(model, X).model.evaluate(), model.evaluate())


def test_a_method_that_only_loads_weights_blocks_nothing():
    def restore(self, state):
        wanted = {name for name, _ in self.named_modules()} & {next(iter(state))}
        return self.load_state_dict({name: state[name] for name in wanted}), self.c.weight.device

    assert count("batch_norm", fold(block(pair_forward, restore=restore), X).model, X) == 0


class Holder:
    """An object that is no module and no collection."""

    def __init__(self, *items):
        self.items = items

    def __iter__(self):
        return iter(self.items)

    def first(self, x):
        return self.items[0](x)


class Stages(nn.Module):
    """It gets at its blocks without naming them."""

    def __init__(self, route, use):
        super().__init__()
        self.one, self.two = (
            block(pair_forward, _stem=lambda self, x: self.c(x)) for _ in range(2)
        )
        self.names = ["one", "two"]
        self.listed = [self.one, self.two]
        self.held = Holder(self.one, self.two)
        self.route = route
        self.use = use

    @property
    def computed(self):
        return [self.one, self.two]

    def returned(self):
        return [self.one, self.two]

    def forward(self, x, raw=False):
        for stage in self.route(self):
            x = self.use(stage, x) if raw else stage(x)
        return x

    def features(self, x):
        return [self.use(stage, x) for stage in self.route(self)]


def switched_to_raw(stage, x):
    stage.is_raw = True
    return stage(x)


ROUTES = {
    "getattr": lambda m: [getattr(m, name) for name in m.names],
    "list": lambda m: m.listed,
    "object": lambda m: m.held.items,
    "property": lambda m: m.computed,
    "method": lambda m: m.returned(),
}
USES = {
    "layer": lambda stage, x: stage.c(x),
    "private method": lambda stage, x: stage._stem(x),
    "setting": switched_to_raw,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("method", ["forward", "features"])
def test_a_parent_that_gets_at_its_blocks_by_another_route(method, route, use):
    unused = "features" if method == "forward" else "forward"
    members = {"features": None, "forward": lambda self, x: self.two(self.one(x))}
    model = type("Parent", (Stages,), {unused: members[unused]})(ROUTES[route], USES[use]).eval()
    folded = fold(model, X).model
    args = (X, True) if method == "forward" else (X,)
    torch.testing.assert_close(getattr(folded, method)(*args), getattr(model, method)(*args))


def after_printing(self, x):
    layers = self.children()
    print(layers)
    return next(layers)(x)


def at_the_eighth_turn(self, x):
    y = self.c(x)
    for turn, _ in enumerate(self.turns):
        if turn == 7:
            return y
    return self.b(y)


def after_long_statistics(self, x, path=None, verbose=False, features=False):
    found = [(p.mean(), p.std(), p.min(), p.max()) for p in [*self.parameters()] * 10]
    if path is not None:
        torch.save(self.state_dict(), path)
    if verbose:
        print(found)
    return self.c(x) if features else x


INDIRECT = {
    "iterable": lambda self, x: [layer(x) for layer in self.holder],
    "method of an object": lambda self, x: self.holder.first(x),
    "state dict": lambda self, x: F.conv2d(x, self.state_dict()["c.weight"]),
    "printed": after_printing,
    "long iterable": at_the_eighth_turn,
    "long saving method": after_long_statistics,
}


@pytest.mark.parametrize("name", INDIRECT)
def test_a_method_that_gets_at_a_layer_indirectly(name):
    model = block(pair_forward, embed=INDIRECT[name])
    model.holder = Holder(model.c)
    model.turns = Holder(*range(8))
    options = {"features": True} if name == "long saving method" else {}
    folded = fold(model, X).model
    torch.testing.assert_close(folded.embed(X, **options), model.embed(X, **options))


def test_a_training_loop_that_lists_modules_blocks_nothing():
    def fit(self, loader, path):
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        for x, y in loader:
            print("%.3f" % self.loss(self(x)[0], y))  # noqa: UP031
        torch.save(self.state_dict(), path)

    model = type("Trained", (Headed,), {"fit": fit})(block(pair_forward))
    model.loss = nn.MSELoss().eval()
    assert count("batch_norm", fold(model, X).model, X) == 0


def test_a_method_named_fuse_that_a_patched_forward_calls_is_left_alone():
    model = block(pair_forward, fuse=lambda self: 3)
    model.forward = lambda x: model.b(model.c(x)) * model.fuse()
    folded = fold(model, X).model
    assert count("batch_norm", folded, X) == 0
    assert_same(model, folded, X)


def test_a_method_that_reaches_into_a_block():
    class Outer(Headed):
        def probe(self, x):
            return self.inner.c(x)

    model = Outer(block(pair_forward))
    assert_same(model.probe, fold(model, X).model.probe, X)


def test_a_private_method_that_the_parent_calls():
    class Outer(Headed):
        def low(self, x):
            return self.inner._stem(x)

    inner = block(lambda self, x: self.b(self._stem(x)), _stem=lambda self, x: self.c(x))
    model = Outer(inner)
    assert_same(model.low, fold(model, X).model.low, X)


def test_a_call_method_of_its_own():
    def call(self, x, raw=False):
        return self.c(x) if raw else nn.Module.__call__(self, x)

    model = block(pair_forward, __call__=call)
    assert_same(partial(model, raw=True), partial(fold(model, X).model, raw=True), X)


def test_a_method_that_fuses_something_else_is_left_alone():
    methods = {"fuse_lora": lambda self, scale=1: scale, "fuse": lambda self, *parts: sum(parts)}
    folded = fold(block(pair_forward, **methods), X).model
    assert (count("batch_norm", folded, X), folded.fuse_lora(), folded.fuse(1, 2)) == (0, 1, 3)


def test_a_loop_that_catches_everything_ends():
    def serve(self, queue):
        while True:
            try:  # noqa: SIM105
                queue.put(self.c(queue.get()))
            except:  # noqa: E722
                pass

    assert "other-path" in reasons(fold(block(pair_forward, serve=serve), X))


def test_methods_that_keep_a_pair_together_or_are_meant_for_fusing_block_nothing():
    methods = {
        "embed": lambda self, x: self.b(self.c(x)).mean(),
        "forward_fuse": lambda self, x: self.c(x),
        "groups": lambda self, rate: [{"params": self.c.parameters(), "lr": rate}],
        "reset": lambda self: nn.init.zeros_(self.c.weight),
    }
    assert count("batch_norm", fold(block(pair_forward, **methods), X).model, X) == 0


def test_no_method_is_run_for_real(tmp_path, capsys):
    calls = []

    def save(self, name):
        calls.append(name)
        print("saving")
        torch.save(self.c.state_dict(), tmp_path / "weights.pt")
        with open(tmp_path / "log.txt", "w") as file:
            file.write(str(self.c(torch.ones(IMAGE))))
        return self.folder

    folder = property(lambda _: os.mkdir(tmp_path / "folder"))
    fold(block(pair_forward, save=save, folder=folder), X)
    assert (calls, list(tmp_path.iterdir()), capsys.readouterr().out) == ([], [], "")


def across_blocks():
    return Sequential(Sequential(conv(), nn.Tanh(), conv()), bn(), nn.Tanh())


def into_the_head():
    return Sequential(conv(), nn.Tanh(), bn(), conv(1))


@pytest.mark.parametrize(
    ("make", "reason"), [(across_blocks, "block-boundary"), (into_the_head, "last-layer")]
)
def test_what_the_rule_holds_back_is_folded_in_a_saved_program(make, reason, tmp_path):
    model = randomised(make())
    result = fold(model, X)
    assert reasons(result) == [reason]
    assert_same(model[:-1], result.model[:-1], X)
    result.save(tmp_path / "m.pt2")
    saved = torch.export.load(tmp_path / "m.pt2").module()
    assert count("batch_norm", saved, X) == 0
    assert_same(model, saved, X)


def test_the_rule_is_not_blamed_for_a_norm_that_a_program_keeps_too():
    model = randomised(Sequential(Sequential(conv(), conv(), nn.Tanh()), bn(), nn.Tanh()))
    assert reasons(fold(model, X)) == ["nonlinear"]


def test_a_layer_that_no_example_ran_may_be_switched_in():
    layers = nn.ModuleDict({"a": conv(), "b": conv()})
    model = randomised(
        Net(lambda m, x: m.b(m.layers[m.active](x)), layers=layers, b=bn(), active="a")
    )
    folded = fold(model, X).model
    model.active = folded.active = "b"
    assert_same(model, folded, X)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = conv()
        self.adapters = nn.ModuleDict({"a": conv(), "b": conv()})
        self.active = "a"

    def forward(self, x):
        return self.base(x) + self.adapters[self.active](x)


def test_a_block_with_a_second_adapter_is_not_merged_with_the_norm_after_it():
    residual = Net(lambda m, x: m.b(m.adapted(x)) + x, adapted=Adapted(), b=bn())
    model = randomised(Sequential(residual, nn.Tanh(), conv()))
    folded = fold(model, X).model
    model[0].adapted.active = folded[0].adapted.active = "b"
    assert_same(model, folded, X)


def test_a_layer_that_is_switched_off_elsewhere_blocks_nothing():
    def body(m, x):
        y = m.b(m.c(x))
        return y + m.shortcut(x) if m.has_shortcut else y

    model = Net(body, c=conv(), b=bn(), shortcut=conv(), has_shortcut=False)
    assert reasons(fold(randomised(model), X)) == []


def test_the_reason_is_that_of_the_direction_in_which_a_program_folds():
    def body(m, x):
        return m.head(m.b(m.c(x).view(-1, 4, 8, 8)).relu())

    model = randomised(Net(body, c=conv(), b=bn(), head=conv(1)), negative=False)
    assert reasons(fold(model, X)) == ["unknown-shape"]


def test_a_part_that_did_not_run_may_share_a_layer():
    shared = conv()
    model = Net(lambda m, x: m.actor(x), actor=Sequential(shared, bn()))
    model.critic = Sequential(shared, nn.Tanh(), conv())
    assert_same(randomised(model).critic, fold(model, X).model.critic, X)


def test_a_norm_for_two_or_three_axes_refuses_the_other_number():
    folded = fold(randomised(Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), X[0, :, 0, :4]).model
    with pytest.raises(bnfold.InputError, match="with 2 axes"):
        folded(torch.randn(2, 4, 4))


def test_a_merged_branch_cannot_be_called_or_replaced():
    folded = fold(randomised(RepBlock()), X).model
    with pytest.raises(bnfold.InputError, match="merged"):
        folded.dense(X)
    with pytest.raises(bnfold.InputError, match="merged"):
        folded.dense = nn.Identity()


def test_branches_merge_in_their_own_block_behind_a_linear_one():
    model = randomised(Sequential(Sequential(conv(), bn()), RepBlock()))
    result = fold(model, X)
    assert (count("conv", result.model, X), reasons(result)) == (2, [])
    assert_same(model[0], result.model[0], X)


def test_calls_add_examples():
    model = block(pair_forward, decode=lambda self, z: self.steps(z))
    assert reasons(fold(model, X)).count("not-run") == 7
    result = fold(model, X, calls=["decode"])
    assert count("batch_norm", result.model.decode, X) == 0
    assert_same(model.decode, result.model.decode, X)


class Recorder:
    def __init__(self):
        self.seen = []

    def __call__(self, _module, _args, output):
        self.seen.append(output)

    def keep(self, module, args, output):
        self(module, args, output)


HOOKS = {
    "object": lambda recorder: recorder,
    "bound method": lambda recorder: recorder.keep,
    "partial": lambda recorder: partial(Recorder.keep, recorder),
    "partial of a list": lambda recorder: partial(
        lambda to, *args: to.append(args[2]), recorder.seen
    ),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_writes_to_the_users_own_recorder(name):
    recorder = Recorder()
    model = randomised(Sequential(Sequential(conv(), bn()), nn.Tanh()))
    model[0].register_forward_hook(HOOKS[name](recorder))
    folded = fold(model, X).model
    recorder.seen.clear()
    model(X), folded(X)
    assert count("batch_norm", folded, X) == 0
    torch.testing.assert_close(*recorder.seen[:2])


def test_a_recorder_that_the_model_holds_is_copied_with_it():
    model = randomised(
        Net(lambda m, x: m.steps(x), steps=Sequential(conv(), bn()), kept=Recorder())
    )
    model.steps.register_forward_hook(model.kept.keep)
    folded = fold(model, X).model
    folded(X)
    assert (len(model.kept.seen), len(folded.kept.seen)) == (0, 1)


@torch.no_grad()
def test_a_saved_program_tells_apart_two_arguments_that_the_example_shares(tmp_path):
    model = block(lambda self, x, y: self.b(self.c(x)) - y)
    fold(model, X, X).save(tmp_path / "m.pt2")
    assert_same(model, torch.export.load(tmp_path / "m.pt2").module(), X, X + 1)
