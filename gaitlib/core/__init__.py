"""The method on plain arrays, with no settings, runs or files."""
