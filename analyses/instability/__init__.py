"""Motion next to x* that limits what any Lyapunov function can do.

Motion that grows shows that the system is unstable. Motion that decays caps the rate.
"""
