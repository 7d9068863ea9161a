"""latentkv inside other frameworks: transformers, vLLM and torch.distributed. Each has a page in docs/."""
