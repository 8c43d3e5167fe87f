"""Conditions as queries, and queries as solver input. Everything here is plain data."""
