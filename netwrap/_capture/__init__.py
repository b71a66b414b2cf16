"""Recording a step once, as a tape, and running that in place of its Python code.

A `recorder` writes the `tape`, while an `observer` notes the Python code that runs. `passes`,
`memory` and `draws` rewrite the tape, and a back end runs it: `replay` kernel by kernel, or
`inductor` compiled. The tape stands in for the code as long as the `call` looks the same, and the
`guard` finds that nothing which the code can read has changed. `captured_step` has the protocol
that ties these together. `cost` says when compiling pays.
"""
