"""The project's own speed limits, and the command that holds a run against them. It is not part of the package."""
