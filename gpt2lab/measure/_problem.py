"""To be deleted: use _case."""
# ruff: noqa
# mypy: ignore-errors
from gpt2lab.measure._case import Case, ShapeLike, _values, precision_for


class Problem:
    def __init__(self, op, shape, precision):
        self.op, self.shape, self.precision = op, shape, precision
        self.values = _values(op, tuple(shape.items()), precision)
        self.arrays, self.outputs = self.values.arrays, op.outputs_at(shape)

    expected = property(lambda self: self.values.expected)

    def add_to(self, program, variant, arrays=None):
        return Case(variant, self.shape, self.precision).add_to(program, arrays)


problem_for = Problem
