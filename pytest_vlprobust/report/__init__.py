"""Views of results.

`pictures` and `export` run where the model is. All the others work on records, and never import torch.
"""
