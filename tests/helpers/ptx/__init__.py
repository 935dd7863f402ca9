"""Runs the PTX that Triton compiles, on the CPU: `pytest --emulate sm_90 -k triton`.

Unlike Triton's interpreter, this sees what the compiler did: integer widths, layouts, shuffles and shared
memory. It rejects an access that is misaligned or outside the tensors. All threads run in lockstep and
approximate functions are exact, so it shows neither races nor the hardware's rounding.
"""
