"""Lipschitz constants of networks: proved upper bounds, and slopes that are attained."""
