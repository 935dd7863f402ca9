"""The Triton backend. Its modules import Triton, so they are imported when a GPU tensor first arrives."""
