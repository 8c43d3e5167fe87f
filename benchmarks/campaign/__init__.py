"""A campaign against wrong verdicts, on problems whose answers are known by construction."""
