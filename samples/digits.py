"""A small network for scikit-learn's 8×8 digits. Run this file to train it and write the samples.

    python samples/digits.py        needs torch, safetensors and scikit-learn

The data is the UCI "Optical Recognition of Handwritten Digits" set (E. Alpaydin and C. Kaynak).
"""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

WEIGHTS = Path(__file__).with_suffix(".safetensors")
EPOCHS = 30


class Branches(nn.Module):
    """Three parallel branches that one convolution can replace. Other tools leave `skip_norm`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.wide = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.wide_norm = nn.BatchNorm2d(channels)
        self.narrow = nn.Conv2d(channels, channels, 1, bias=False)
        self.narrow_norm = nn.BatchNorm2d(channels)
        self.skip_norm = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.wide_norm(self.wide(x)) + self.narrow_norm(self.narrow(x)) + self.skip_norm(x)


class DigitsNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # A plain pair, which every tool folds.
        self.stem = nn.Conv2d(1, 16, 3, padding=1, bias=False)
        self.stem_norm = nn.BatchNorm2d(16)
        self.branches = Branches(16)
        # This one must stay: a ReLU is behind it, and zero padding is ahead.
        self.padded_norm = nn.BatchNorm2d(16)
        self.reduce = nn.Conv2d(16, 32, 3, stride=2, padding=1)
        # This one folds forward, through the flatten and the dropout. Other tools leave it.
        self.head_norm = nn.BatchNorm2d(32)
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(32 * 4 * 4, 10)

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem_norm(self.stem(image)).relu()
        x = self.branches(x).relu()
        x = self.reduce(self.padded_norm(x)).relu()
        return self.head(self.dropout(self.head_norm(x).flatten(1)))


def load_data() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training images and labels, then the same for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None]
    labels = torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return images[~held_out], labels[~held_out], images[held_out], labels[held_out]


def trained() -> DigitsNet:
    """The network with its stored weights, in eval mode."""
    model = DigitsNet()
    model.load_state_dict(load_file(WEIGHTS))
    return model.eval()


def train(images: Tensor, labels: Tensor) -> DigitsNet:
    torch.manual_seed(0)
    model = DigitsNet()
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(labels)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()
        schedule.step()
    return model.eval()


def main() -> None:
    train_images, train_labels, test_images, test_labels = load_data()
    model = train(train_images, train_labels)
    print(f"test accuracy: {(model(test_images).argmax(1) == test_labels).float().mean():.1%}")
    save_file(model.state_dict(), WEIGHTS)
    torch.onnx.export(
        model,
        (test_images[:1],),
        WEIGHTS.with_suffix(".onnx"),
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
        do_constant_folding=False,  # or the exporter folds the plain pairs itself
    )


if __name__ == "__main__":
    main()
