"""Markdown tables of figures with their spread."""

import numpy as np


def spread(values, digits=3):
    """Format a mean with the standard deviation over runs."""
    deviation = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{deviation}"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|---" * len(cells) + "|", flush=True)
