"""Fast, calibrated posterior samplers for inverse problems, learned from pairs.

x is the unknown and y the observation.
"""

import lazy_loader

__version__ = "0.3.0"

# Each name in __init__.pyi is imported on first use, so `twistflow --help` does not load PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
