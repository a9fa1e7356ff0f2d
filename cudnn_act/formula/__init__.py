"""Formulas as graphs: tracing, elementary functions, gradients and lowering. Knows no device."""
