"""The one way to call a user's model: its arguments, its times, its writes and its wrapped outputs."""

from fmkernels.model.call import Model, ModelCall
from fmkernels.model.structure import State, Structure, check_leaf
from fmkernels.model.times import to_batch_times

__all__ = ["Model", "ModelCall", "State", "Structure", "check_leaf", "to_batch_times"]
