# A double integrator under a neural controller with limits.
time: discrete
modes:
  - A: [[1, 1], [0, 1]]
    B: [[0.5], [1]]
controller: {onnx: policy.onnx, lower: [-1], upper: [1]}
initial: {lower: [2.5, -0.25], upper: [3, 0.25]}
steps: 5
avoid: [{lower: [1.2, -0.4], upper: [1.8, 0.2]}]
goal: {lower: [-0.5, -0.3], upper: [0.5, 0.3]}
