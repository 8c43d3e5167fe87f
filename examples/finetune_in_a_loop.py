"""Fine-tune someone else's ONNX network in an ordinary PyTorch loop, until it is proved.

The task loss stands for whatever the network was trained for. Here it keeps the original's outputs.
The result is written to V_tuned.onnx, in the current folder.
"""

from pathlib import Path

import torch

import lyapcert

HERE = Path(__file__).parent

torch.manual_seed(0)
V = lyapcert.to_module(HERE / "V_flawed.onnx")
states = torch.randn(4096, 2)
targets = V(states).detach()

optimizer = torch.optim.Adam(V.parameters(), lr=1e-3)
loss = lyapcert.LyapunovLoss(HERE / "system.yaml", V)
print(loss.verify())
lyapcert.attach(optimizer, loss)

for step in range(1, 1001):
    batch = torch.randint(len(states), (128,))
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(V(states[batch]), targets[batch]).backward()
    optimizer.step()
    if loss.proved:
        V.save("V_tuned.onnx")
        change = (V(states) - targets).norm() / targets.norm()
        print(f"\nAfter {step} steps, the outputs have moved by {change:.1%}.")
        break

print(loss.verify())
