"""A watched program computes, prints and stores exactly what it would unwatched."""

import re

from tests.mode_checks.support import python, watch, write

PROGRAM = """
    import copy, gc, hashlib, logging, pickle, random, traceback, weakref
    import numpy, torch
    from torch import nn

    class Block(nn.Linear):
        def __call__(self, x):
            return super().__call__(x)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

        def forward(self, x):
            return nn.functional.dropout(self.norm(self.first(x)), 0.5, self.training)

    class Breaks(Net):
        def forward(self, x):
            x = self.first(x)
            torch._dynamo.graph_break()
            return self.norm(x) if self.training else x

    def show(*values):
        print(*(hashlib.sha256(repr(value).encode()).hexdigest()[:12] for value in values))

    def fit(model, run=None):
        optimizer = torch.optim.Adam(model.parameters())
        def step(batch):
            model(batch).square().sum().backward()
            optimizer.step()
        for batch in loader:
            (run(step) if run else step)(batch)
        show([parameter.tolist() for parameter in model.parameters()])

    def backend(graph, inputs):
        print(graph.code)
        return graph.forward

    torch._logging.set_logs(dynamo=logging.ERROR)  # its lines hold the time
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    x, model = torch.randn(8, 4), Net()
    loader = torch.utils.data.DataLoader(torch.randn(16, 4), 8, shuffle=True, num_workers=1)
    fit(model)
    show(sorted(vars(model)), sorted(vars(copy.deepcopy(model))), pickle.dumps(nn.Dropout().eval()))

    hooked = nn.Sequential(Block(4, 4), Net())
    hooked[1].register_forward_hook(lambda module, args, output: output + 1)
    fit(torch.compile(hooked, backend=backend, fullgraph=True))
    fit(torch.compile(Breaks(), backend=backend))
    fit(Net(), torch.compile(backend=backend))
    in_place = Net()
    in_place.compile(backend=backend, fullgraph=True)
    fit(in_place)
    print(dict(torch._dynamo.utils.counters["stats"]))

    model.eval()
    print(torch.jit.script(model).code, torch.jit.trace(model, x).code)
    print(torch.fx.symbolic_trace(model).code)
    for strict in False, True:
        print(torch.export.export(model, (x,), strict=strict))
    with torch.no_grad():
        show(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()(x[None]).tolist())
    show(torch.get_rng_state().tolist(), random.random(), numpy.random.rand())

    gc.disable()
    doomed = Net()
    output = doomed(x)
    output.sum().backward()
    references = weakref.ref(doomed), weakref.ref(output)
    del doomed, output
    print([reference() for reference in references])

    nn.Softmax()(x)  # a warning that names a frame far up the stack
    for mistake in lambda: Net()(x[:1]), lambda: model.train("yes"), lambda: x.sum().backward():
        try:
            mistake()
        except Exception:
            traceback.print_exc()
    Net()(x[0])
"""


def test_results_output_and_failures_are_unchanged(tmp_path):
    write(tmp_path, "main.py", PROGRAM)
    plain, watched = python(tmp_path, "main.py"), watch(tmp_path, "main.py")
    assert plain.stderr.endswith("ValueError: expected 2D or 3D input (got 1D input)\n"), (
        plain.stderr
    )
    assert (
        re.sub(r"\n(main.py:\d+:\d+: BNF.*\n|bnfold watch: .*\n)+", "", watched.stderr)
        == plain.stderr
    )
    assert watched.stdout == plain.stdout
    assert watched.returncode == plain.returncode
