"""Engines that need every unit to be piecewise linear."""
