"""Elementwise formulas: the intermediate representation between the mathematics and the backends.

The mathematics is written once, with Python's operators on `Expr`. `program` turns it into a graph that any
backend runs in one pass, and `gradient.differentiate` derives the graph of the backward pass.
"""

from fmkernels.formula.cache import formula
from fmkernels.formula.expression import (
    Expr,
    coefficient,
    field,
    hypot,
    less,
    mask,
    minimum,
    propagate_nan,
    sqrt,
    time,
    where,
)
from fmkernels.formula.graph import COMPUTE_DTYPE, INPUT_DTYPE, Program, Result, program, reduce_sum, store

__all__ = [
    "COMPUTE_DTYPE",
    "INPUT_DTYPE",
    "Expr",
    "Program",
    "Result",
    "coefficient",
    "field",
    "formula",
    "hypot",
    "less",
    "mask",
    "minimum",
    "program",
    "propagate_nan",
    "reduce_sum",
    "sqrt",
    "store",
    "time",
    "where",
]
