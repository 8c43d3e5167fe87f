"""One module for each verb: it reads the input, runs an analysis and writes the output."""
