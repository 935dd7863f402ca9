"""Elementwise formulas: the intermediate representation between the mathematics and the backends.

The mathematics is written once, with Python's operators on `Expr`. `program` turns it into a graph that any
backend runs in one pass, and `gradient.differentiate` derives the graph of the backward pass.
"""

from fmkernels.formula.cache import formula
from fmkernels.formula.expression import (
    Expr,
    atan2,
    coefficient,
    cos,
    detach,
    expm1,
    field,
    get_components,
    hypot,
    less,
    log1p,
    mask,
    maximum,
    minimum,
    propagate_nan,
    remainder,
    round_to_integer,
    row_sum,
    select,
    sin,
    sqrt,
    stack,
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
    "atan2",
    "coefficient",
    "cos",
    "detach",
    "expm1",
    "field",
    "formula",
    "get_components",
    "hypot",
    "less",
    "log1p",
    "mask",
    "maximum",
    "minimum",
    "program",
    "propagate_nan",
    "reduce_sum",
    "remainder",
    "round_to_integer",
    "row_sum",
    "select",
    "sin",
    "sqrt",
    "stack",
    "store",
    "time",
    "where",
]
