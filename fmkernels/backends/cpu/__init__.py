"""The CPU backend: lowers a program for the C++ interpreter in csrc/elementwise, and launches it."""
