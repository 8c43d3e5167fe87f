"""Control loops as users store them, whose every answer is held against the files."""
