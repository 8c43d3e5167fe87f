"""The search on smooth graphs: second-order Taylor models, on eight boxes at a time."""
