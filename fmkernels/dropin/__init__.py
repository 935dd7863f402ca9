"""Drop-in replacements for other libraries' classes, which run on the fused kernels."""
