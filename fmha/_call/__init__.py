"""The one way from a call's arguments to its kernels, forward and backward.

`attend` sorts the arguments into options and named tensors. `plans` finds the plan for them and
runs it. If there is none yet, `describe` makes a `Request` of the options, and `planning` validates
the call, has it dispatched, and makes one.

`eager` puts that behind an autograd node. For whatever traces or intercepts, `traced` calls the
operator ``fmha::attention`` instead, whose body in `operators` goes to `plans` in turn.
"""
