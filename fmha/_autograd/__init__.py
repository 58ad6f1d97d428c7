"""The boundary between the ops and PyTorch's autograd, compiler and function transforms.

`eager` serves plain calls and is kept off `torch.library`, whose overhead would exceed the rest of
the call. `traced` serves everything that traces or intercepts, and tensors that are
not plain memory. Both end in `direct`, for ops that
implement `run`, or in `applied`, for ops that override `apply`.
"""
