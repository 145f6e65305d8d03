"""Evidence that cases/ cannot show, where every file has a BatchNorm and no message is read."""

import pytest

from tests.lint.support import PRELUDE, findings, notebook, write

USE = "net.load_state_dict(torch.load('a.pt'))\nprint(net(x).argmax())\n"


def test_an_empty_package_gives_way_to_an_installed_one_of_the_same_name(tmp_path):
    write(tmp_path, ".git/HEAD", "")
    write(tmp_path, "nets.py", PRELUDE)
    write(tmp_path, "clip/__init__.py", "import sys\nsys.path.append('.')\n")
    script = "import clip, torch\nnet = clip.build()\n" + USE
    write(tmp_path, "clip/main.py", script)
    assert findings(tmp_path) == []
    assert "the layers of `net` are not in view" in findings("--strict", tmp_path)[0]["message"]


def test_a_subclass_of_an_architecture_is_reported_for_its_batchnorm(tmp_path):
    subclass = "import torchvision\nclass Mine(torchvision.models.ResNet):\n    pass\n"
    write(tmp_path, "a.py", subclass + "net = Mine()\n" + USE)
    assert "affects the BatchNorm of `Mine`" in findings(tmp_path)[0]["message"]


@pytest.mark.parametrize(("rate", "count"), [("0.3", 1), ("0.0", 0)])
def test_a_recurrent_layer_counts_for_a_model_picked_by_name_if_it_has_dropout(
    tmp_path, rate, count
):
    layer = f"    def __init__(self):\n        self.rnn = nn.LSTM(4, 4, 2, dropout={rate})\n"
    write(
        tmp_path, "zoo/rnn.py", f"class Model(nn.Module):\n{layer}    def forward(self, x): ...\n"
    )
    write(
        tmp_path,
        "a.py",
        "import importlib, torch\nnet = importlib.import_module(name).Model()\n" + USE,
    )
    assert ["most models of this project" in found["message"] for found in findings(tmp_path)] == [
        True
    ] * count


def test_a_pickle_that_may_be_one_of_several_models_cites_no_layer(tmp_path):
    saves = "torch.save(Net(), first)\ntorch.save(nn.Sequential(nn.Dropout()), second)\n"
    write(tmp_path, "a.py", PRELUDE + saves + "net = torch.load(path)\nprint(net(x).argmax())\n")
    (found,) = findings(tmp_path)
    assert "which affects each model that is saved;" in found["message"]


def test_a_place_in_a_notebook_is_named_by_its_cell(tmp_path):
    write(tmp_path, "tools.py", "def label(net, x):\n    return net(x).argmax().item()\n")
    script = "import tools\nnet = Net()\nnet.load_state_dict(weights)\ntools.label(net, x)"
    write(tmp_path, "a.ipynb", notebook(PRELUDE, script))
    (found,) = findings(tmp_path)
    assert "(built at cell 3, line 2 of a.ipynb)" in found["message"]
