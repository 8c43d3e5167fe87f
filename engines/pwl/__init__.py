"""Engines that need every unit to be piecewise linear, and that the search does not call."""
