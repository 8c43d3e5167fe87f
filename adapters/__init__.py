"""The outside world: file formats, frameworks and solvers."""
