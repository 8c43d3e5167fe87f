"""Changing the weights of V, and of a controller, until the Lyapunov conditions are proved.

`constraints`, `design` and `conditions` say what may change and what must hold. On them rest
`repair` and `fitting`, which take shortest steps (`attack`, `sqp`, `cegis`), and `published` and
`modules`, which descend on the `loss` of Dai et al. (2020).
"""
