"""From a system alone to a proved Lyapunov network, or to evidence that there is none."""
