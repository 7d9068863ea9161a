"""The names that the plug-in's modules share."""

NAME = "latentkv"

# The launcher sets this variable for the schedulers that it starts, since they build their pool before any back end.
FP4_REQUEST = "_LATENTKV_SGLANG_FP4"
