"""What a Lyapunov function must satisfy, as graphs."""
