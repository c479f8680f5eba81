"""How each runtime is started and used. A script is run as `python SCRIPT.py RUNTIME`.

Each module has `each(function, items, shared, workers)`, a parallel map that also hands every call
the values in `shared`; and `backend()`, for joblib. Those with Ray's API have it as `api`.
"""

import importlib
import sys

runtime = importlib.import_module(f"on.{sys.argv[1]}")
