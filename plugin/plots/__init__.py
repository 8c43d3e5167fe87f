"""Figures. They show sampled floating-point values, and prove nothing."""
