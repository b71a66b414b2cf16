"""`compile=True`: forward, loss, backward and update as one compiled graph.

An ordinary step is recorded as a `tape` of tensor operations, while an `observer` notes the Python
code that runs. A `program` is that tape and the `update`, compiled. The `stepper` runs it in place
of the Python code for as long as the `call` looks the same and the `guard` finds that nothing the
code can read has changed; otherwise it records again. Without `compile`, a small step's tape is
`replay`ed as it is.
"""

from netwrap._training.compiled.replay import ReplayingStepper
from netwrap._training.compiled.stepper import CompiledStepper, CompiledWorkerStepper

__all__ = ["CompiledStepper", "CompiledWorkerStepper", "ReplayingStepper"]
