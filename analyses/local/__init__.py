"""The proof next to the equilibrium, where no box has a margin, for loops with smooth units."""
