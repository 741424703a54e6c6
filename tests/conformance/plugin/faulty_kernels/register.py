"""The list that the other modules add their kernels to."""

#: Each faulty kernel, with its clause and the level that reaches it.
FAULTS = {}


def caught_by(clause, level="quick"):
    def register(steps):
        FAULTS[steps] = clause, level
        return steps

    return register
