"""A training loop that validates without calling `model.eval()`."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = torch.randn(12, 4, 8)
losses = []
for _epoch in range(2):
    model.train()
    for batch in batches[:8]:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        losses.append(sum(model(batch).square().mean() for batch in batches[8:]))
