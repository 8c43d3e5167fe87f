"""PyTorch: modules as networks, and networks as modules. Importing a submodule imports torch."""
