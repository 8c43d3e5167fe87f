"""Algorithms made of many queries."""
