# An inverted pendulum with a weak motor, sampled every 0.05 s. train_pendulum.py makes its policy.
time: discrete
inputs: [torque]
parameters: {dt: 0.05, g: 9.81, friction: 0.1}
dynamics:
  angle: angle + dt*speed
  speed: speed + dt*(g*sin(angle) - friction*speed + torque)
controller: {onnx: pendulum_policy.onnx, lower: -5, upper: 5}
region: {lower: [-3, -7], upper: [3, 7]}
equilibrium: nearest
