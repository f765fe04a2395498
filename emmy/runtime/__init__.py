"""From a call of a kernel to its launch. Imports run one way: `tuning`, `jit`, `arrays`, `cuda`.

`jit.kernel.Kernel.__call__` takes a call down one path:

1. `jit.warm` looks for an earlier launch like it. If there is one, the call goes straight to step 7.
2. `jit.arguments` makes a `View` or a `Scalar` of each argument, with `arrays`.
3. `jit.devices` resolves the options to a device and a target.
4. `jit.tracing` finds or makes the trace for the `jit.signature`, and its `conditions` are checked.
5. `jit.programs` finds the binary in memory or in `jit.cache`, or else compiles it.
6. `jit.calls` has `cuda.modules` load it, and makes a `Plan`. On "cpu" and "sim" it runs the program itself.
7. `cuda.launching` launches it.

`jit.replay` skips a whole host function, and goes from a `jit.recording` of its launches to step 7.
"""
