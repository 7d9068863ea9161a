"""Other libraries' MLA decode calls, on latentkv. They take PyTorch tensors. docs/compat.md is the manual."""
