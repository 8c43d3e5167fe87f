"""Write pendulum_policy.onnx, the controller of pendulum.yaml, into the current folder.

This is plain PyTorch: roll the loop out, and descend on its cost.
"""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(policy.parameters(), lr=0.05)
for _ in range(100):
    angle, speed = torch.rand(2, 64) - 0.5
    cost = torch.zeros(())
    for _ in range(20):
        torque = policy(torch.stack([angle, speed], 1))[:, 0].clamp(-5, 5)
        acceleration = 9.81 * angle.sin() - 0.1 * speed + torque
        angle, speed = angle + 0.05 * speed, speed + 0.05 * acceleration
        cost = cost + (angle**2 + 0.1 * speed**2 + 0.01 * torque**2).mean()
    optimizer.zero_grad()
    cost.backward()
    optimizer.step()

torch.onnx.export(policy.eval(), (torch.zeros(1, 2),), "pendulum_policy.onnx", dynamo=False)
