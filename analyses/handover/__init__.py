"""Regions of attraction for a V that fails next to x*, where a constructed function takes over."""
